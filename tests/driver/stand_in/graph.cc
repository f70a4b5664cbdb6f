// The graph extension. A blob is the model as the plugin sent it, and OpenVINO's CPU device runs it.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string_view>
#include <thread>

#include "extensions.h"
#include "openvino/c/openvino.h"
#include "state.h"

namespace stand_in {

struct Port {
  std::string name;
  ov_element_type_e type;
  std::vector<int64_t> dims;
};

template <typename Object>
using Owned = std::shared_ptr<Object>;

struct Graph {
  std::string blob;
  Owned<ov_model_t> model;
  std::vector<Port> ports;  // Inputs, then outputs.
  size_t inputs = 0;
  std::vector<void*> arguments;
  std::mutex running;
  Owned<ov_compiled_model_t> compiled;
  Owned<ov_infer_request_t> request;
};

namespace {

struct Refusal {
  ze_result_t result;
  std::string log;
};

thread_local std::string build_log;

void Check(ov_status_e status) {
  if (status != OK) throw Refusal{ZE_RESULT_ERROR_MODULE_BUILD_FAILURE, ov_get_last_err_msg()};
}

template <typename Object, typename Create, typename... Arguments>
Owned<Object> Own(void (*release)(Object*), Create create, Arguments... arguments) {
  Object* object = nullptr;
  Check(create(arguments..., &object));
  return {object, release};
}

ov_core_t* Cpu() {
  static ov_core_t* const core = [] {
    ov_core_t* made = nullptr;
    Check(ov_core_create(&made));
    // These are the emulator's properties without its fusions, for the reasons that jax_npu gives there.
    Check(ov_core_set_property(made, "CPU", "INFERENCE_PRECISION_HINT", "f32"));
    Check(ov_core_set_property(made, "CPU", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"));
    Check(ov_core_set_property(made, "CPU", "LP_TRANSFORMS_MODE", "NO"));
    Check(ov_core_set_property(made, "CPU", "SNIPPETS_MODE", "DISABLE"));
    return made;
  }();
  return core;
}

// The driver's number for each type that a port may have. It has no boolean ports, so those are bytes.
uint32_t Precision(ov_element_type_e type) {
  const std::map<ov_element_type_e, uint32_t> numbers = {{F32, 1}, {F16, 2}, {U8, 4},  {BOOLEAN, 4}, {I32, 5},
                                                         {I8, 7},  {U4, 11}, {I4, 12}, {NF4, 18}};
  if (!numbers.count(type)) throw Refusal{ZE_RESULT_ERROR_INVALID_ARGUMENT, "error: a port's type is unsupported"};
  return numbers.at(type);
}

Port Describe(const Owned<ov_output_const_port_t>& port) {
  Port result;
  char* name = nullptr;
  ov_shape_t shape;
  Check(ov_port_get_any_name(port.get(), &name));
  Check(ov_port_get_element_type(port.get(), &result.type));
  Check(ov_const_port_get_shape(port.get(), &shape));
  result.name = name;
  result.dims.assign(shape.dims, shape.dims + shape.rank);
  ov_free(name);
  ov_shape_free(&shape);
  Precision(result.type);
  if (result.dims.size() > kMostAxes || std::count(result.dims.begin(), result.dims.end(), 0)) {
    throw Refusal{ZE_RESULT_ERROR_INVALID_ARGUMENT, "error: a port is empty, or has over five axes"};
  }
  return result;
}

// Takes a size of eight bytes, and then that many bytes, from the front of `rest`.
std::string_view TakeSection(std::string_view& rest) {
  uint64_t size = UINT64_MAX;
  if (rest.size() >= sizeof(size)) std::memcpy(&size, rest.data(), sizeof(size));
  if (size > rest.size() - sizeof(size)) throw Refusal{ZE_RESULT_ERROR_INVALID_NATIVE_BINARY, "the blob is cut short"};
  const std::string_view section = rest.substr(sizeof(size), size);
  rest.remove_prefix(sizeof(size) + size);
  return section;
}

void ReadModel(Graph& graph) {
  std::string_view rest = std::string_view(graph.blob).substr(8);  // After the compiler's version and the number 2.
  const std::string xml = WithWrongOps(std::string(TakeSection(rest)));
  const std::string_view bin = TakeSection(rest);
  int64_t size = bin.size();
  const auto weights = Own(ov_tensor_free, ov_tensor_create, U8, ov_shape_t{1, &size});
  void* data = nullptr;
  Check(ov_tensor_data(weights.get(), &data));
  bin.copy(static_cast<char*>(data), bin.size());
  graph.model = Own(ov_model_free, ov_core_read_model_from_memory_buffer, Cpu(), xml.data(), xml.size(), weights.get());

  size_t outputs = 0;
  Check(ov_model_inputs_size(graph.model.get(), &graph.inputs));
  Check(ov_model_outputs_size(graph.model.get(), &outputs));
  for (size_t i = 0; i < graph.inputs + outputs; ++i) {
    const auto get = i < graph.inputs ? ov_model_const_input_by_index : ov_model_const_output_by_index;
    const size_t index = i < graph.inputs ? i : i - graph.inputs;
    graph.ports.push_back(Describe(Own(ov_output_const_port_free, get, graph.model.get(), index)));
  }
  graph.arguments.resize(graph.ports.size());
}

void PlayCompilerFaults(std::string_view model) {
  if (Plays("no compiler")) throw Refusal{ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, ""};
  while (Plays("compiler hangs")) pause();
  if (model.find("MatMul") == model.npos) return;  // The other faults spare the simplest models, as real ones do.
  std::this_thread::sleep_for(std::chrono::milliseconds(std::stol(Setting("COMPILE_MS", "0"))));
  if (Setting("PLATFORM") == "3720" && model.find("\"nf4\"") != model.npos) {
    throw Refusal{ZE_RESULT_ERROR_INVALID_ARGUMENT, "error: this platform has no NF4"};
  }
  if (Plays("compiler out of memory")) throw Refusal{ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, ""};
  if (Plays("refusal")) {
    std::string chatter;
    for (int i = 0; i < 200; ++i) chatter += "[vpux-compiler] running pass " + std::to_string(i) + "\n";
    throw Refusal{ZE_RESULT_ERROR_INVALID_ARGUMENT, chatter + "error: cannot tile 'MatMul_3'\n" + chatter};
  }
}

ze_result_t Create(ze_context_handle_t, ze_device_handle_t, const GraphDescription* description, Graph** made) try {
  if (Plays("lost")) return ZE_RESULT_ERROR_DEVICE_LOST;
  auto graph = std::make_unique<Graph>();
  graph->blob.assign(description->content, description->size);
  // A blob starts with the version of the format that its driver writes, where a model has the compiler's.
  const char version = Setting("BLOB_VERSION", "1")[0];
  if (description->format == kModelFormat) {
    PlayCompilerFaults(graph->blob);
    graph->blob[0] = version;
  } else if (graph->blob.size() < 8 || graph->blob[0] != version) {
    throw Refusal{ZE_RESULT_ERROR_INVALID_NATIVE_BINARY, "the blob is from another version of the driver"};
  }
  ReadModel(*graph);
  Count("graphs");
  *made = graph.release();
  return ZE_RESULT_SUCCESS;
} catch (const Refusal& refusal) {
  build_log = refusal.log;
  return refusal.result;
}

ze_result_t Destroy(Graph* graph) {
  delete graph;
  Count("graphs", -1);
  return ZE_RESULT_SUCCESS;
}

ze_result_t Initialize(Graph* graph) try {
  if (Plays("out of memory")) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  graph->compiled = Own(ov_compiled_model_free, ov_core_compile_model, Cpu(), graph->model.get(), "CPU", size_t{0});
  graph->request = Own(ov_infer_request_free, ov_compiled_model_create_infer_request, graph->compiled.get());
  Count("loads");
  return ZE_RESULT_SUCCESS;
} catch (const Refusal& refusal) {
  return refusal.result;
}

ze_result_t GetBuildLog(Graph*, uint32_t* size, char* log) {
  if (log) std::snprintf(log, *size, "%s", build_log.c_str());
  *size = build_log.size() + 1;
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetCompilerProperties(ze_device_handle_t, CompilerProperties* properties) {
  if (Plays("no compiler")) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
  *properties = {Chained(*properties), ZE_MAKE_VERSION(1, 8), 7, 26, kNativeFormat | kModelFormat, 15};
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetProperties(Graph* graph, GraphProperties* properties) {
  properties->ports = graph->ports.size();
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetProperties2(Graph* graph, GraphProperties* properties) {
  properties->initialisation_stage = 2;  // By `Initialize`, and not by a command list.
  return GetProperties(graph, properties);
}

ze_result_t GetPortProperties(Graph* graph, uint32_t index, PortProperties* properties) {
  const Port& port = graph->ports.at(index);
  for (char* name : {properties->name, properties->friendly_name, properties->tensor_names[0]}) {
    std::snprintf(name, kNameBytes, "%s", port.name.c_str());
  }
  properties->tensor_name_count = 1;
  properties->is_output = index >= graph->inputs;
  properties->rank = port.dims.size();
  std::fill_n(properties->dims, kMostAxes, 1);
  std::copy(port.dims.begin(), port.dims.end(), properties->dims);
  properties->network_precision = properties->device_precision = Precision(Plays("narrow ports") ? U8 : port.type);
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetPortMetadata(Graph* graph, uint32_t index, PortMetadata* metadata) {
  const Port& port = graph->ports.at(index);
  metadata->is_output = index >= graph->inputs;
  metadata->rank = port.dims.size();
  std::copy(port.dims.begin(), port.dims.end(), metadata->dims);
  return ZE_RESULT_SUCCESS;
}

ze_result_t GetBlob(Graph* graph, size_t* size, const char** blob) {
  *size = graph->blob.size();
  if (blob) *blob = graph->blob.data();
  return ZE_RESULT_SUCCESS;
}

ze_result_t SetArgument(Graph* graph, uint32_t index, void* address) {
  if (index >= graph->arguments.size() || !IsKnown(address, 1)) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  graph->arguments[index] = address;
  return ZE_RESULT_SUCCESS;
}

// Requests share a graph, so each command keeps its own copy of the arguments.
ze_result_t AppendExecute(CommandList* list, Graph* graph) {
  if (!graph->request) return ZE_RESULT_ERROR_UNINITIALIZED;
  list->push_back({graph, graph->arguments});
  return ZE_RESULT_SUCCESS;
}

std::atomic<std::chrono::steady_clock::time_point> last_launch{};

// Waits for as long as the settings ask. Returns false if the kernel would have ended the job.
bool PlayDelays() {
  using std::chrono::milliseconds;
  constexpr milliseconds kIdle{10}, kLimit{2000};
  const bool was_idle = std::chrono::steady_clock::now() - last_launch.load() > kIdle;
  const milliseconds delay{std::stol(Setting("LAUNCH_MS", "0")) + (was_idle ? std::stol(Setting("WAKE_MS", "0")) : 0)};
  std::this_thread::sleep_for(std::min(delay, kLimit));
  return delay < kLimit;
}

}  // namespace

ze_result_t Execute(const Command& command) try {
  if (!PlayDelays()) {
    Count("timeouts");
    return ZE_RESULT_ERROR_DEVICE_LOST;
  }
  Graph& graph = *command.graph;
  std::lock_guard lock(graph.running);
  for (size_t i = 0; i < graph.ports.size(); ++i) {
    Port& port = graph.ports[i];
    const ov_shape_t shape{static_cast<int64_t>(port.dims.size()), port.dims.data()};
    const auto tensor = Own(ov_tensor_free, ov_tensor_create_from_host_ptr, port.type, shape, command.arguments[i]);
    size_t size = 0;
    Check(ov_tensor_get_byte_size(tensor.get(), &size));
    if (!IsKnown(command.arguments[i], size)) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    Check(i < graph.inputs
              ? ov_infer_request_set_input_tensor_by_index(graph.request.get(), i, tensor.get())
              : ov_infer_request_set_output_tensor_by_index(graph.request.get(), i - graph.inputs, tensor.get()));
  }
  Check(ov_infer_request_infer(graph.request.get()));
  Count("launches");
  last_launch = std::chrono::steady_clock::now();
  return ZE_RESULT_SUCCESS;
} catch (const Refusal&) {
  return ZE_RESULT_ERROR_UNKNOWN;
}

void* GraphExtension() {
  static void** const table = [] {
    static void* slots[kSlots];
    std::fill_n(slots, kSlots, reinterpret_cast<void*>(+[] { return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE; }));
    const auto set = [](Slot slot, auto* function) { slots[slot] = reinterpret_cast<void*>(function); };
    set(kCreate, Create);
    set(kDestroy, Destroy);
    set(kInitialize, Initialize);
    set(kGetBuildLog, GetBuildLog);
    set(kGetCompilerProperties, GetCompilerProperties);
    set(kGetProperties, GetProperties);
    set(kGetProperties2, GetProperties2);
    set(kGetPortProperties, GetPortProperties);
    set(kGetPortMetadata, GetPortMetadata);
    set(kGetBlob, GetBlob);
    set(kSetArgument, SetArgument);
    set(kAppendExecute, AppendExecute);
    return slots;
  }();
  return table;
}

}  // namespace stand_in
