#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api.h"
#include "buffer.h"
#include "client.h"
#include "event.h"
#include "lazy.h"
#include "shutdown.h"

// What PJRT asks of a function, in the flat arrays that it wants.
struct PJRT_Executable {
  explicit PJRT_Executable(std::shared_ptr<jax_npu::Function> compiled) : function(std::move(compiled)) {
    for (const jax_npu::Shape& shape : function->results) {
      types.push_back(shape.type);
      ranks.push_back(shape.dims.size());
      dims.insert(dims.end(), shape.dims.begin(), shape.dims.end());
    }
    for (const std::string& kind : function->result_memories) {
      memory_kinds.push_back(kind.data());
      memory_kind_sizes.push_back(kind.size());
    }
  }

  std::shared_ptr<jax_npu::Function> function;
  std::vector<PJRT_Buffer_Type> types;
  std::vector<size_t> ranks;
  std::vector<int64_t> dims;
  std::vector<const char*> memory_kinds;
  std::vector<size_t> memory_kind_sizes;

  jax_npu::Lazy<std::pair<std::string, std::string>> optimized;
  jax_npu::Lazy<std::map<std::string, float>> costs;
  jax_npu::Lazy<std::vector<PJRT_NamedValue>> named_costs;
};

struct PJRT_LoadedExecutable {
  PJRT_Device* device;
  std::shared_ptr<jax_npu::Function> function;
  std::atomic<bool> deleted{false};
};

namespace jax_npu {
namespace {

// An xla.DeviceAssignmentProto: one replica and one computation, on device 0.
constexpr std::string_view kAssignment("\x08\x01\x10\x01\x1a\x03\x0a\x01\x00", 9);

void Compile(PJRT_Client_Compile_Args& args) {
  const CallInFlight in_flight;
  const PJRT_Program& source = *args.program;
  if (std::string_view(source.format, source.format_size) != "mlir") {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "jax-npu compiles StableHLO only");
  }
  const auto start = std::chrono::steady_clock::now();
  auto function =
      TheFrontend().compile({source.code, source.code_size}, {args.compile_options, args.compile_options_size});
  const uint64_t spent = (std::chrono::steady_clock::now() - start) / std::chrono::nanoseconds(1);
  function->times->compiles += spent, function->times->total += spent;
  args.executable = new PJRT_LoadedExecutable{&args.client->device, std::move(function)};
}

void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  const CallInFlight in_flight;
  Function& function = *args.executable->function;
  if (args.num_devices != 1 || args.num_args != function.donated.size()) {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT,
                function.name + " takes " + std::to_string(function.donated.size()) + " arguments on one device");
  }

  PJRT_Buffer* const* buffers = args.argument_lists[0];
  const int64_t* spared = args.options->non_donatable_input_indices;
  const int64_t* spared_end = spared + args.options->num_non_donatable_input_indices;
  Arrays arguments;
  arguments.reserve(args.num_args);
  std::vector<PJRT_Buffer*> consumed;
  for (size_t i = 0; i < args.num_args; ++i) {
    arguments.push_back(buffers[i]->Contents());
    if (!function.donated[i]) continue;
    if (std::count(spared, spared_end, static_cast<int64_t>(i))) continue;
    if (std::count(buffers, buffers + args.num_args, buffers[i]) > 1) {
      throw Error(PJRT_Error_Code_INVALID_ARGUMENT,
                  "Attempt to donate a buffer which is used by the same call (argument " + std::to_string(i) + " of " +
                      function.name + ")");
    }
    consumed.push_back(buffers[i]);
  }

  // As on other backends, a donated buffer is gone even if the call fails: it may be half overwritten.
  for (PJRT_Buffer* buffer : consumed) buffer->Delete();
  for (size_t i = 0; i < arguments.size(); ++i) {
    // Another buffer or another call may still have these contents, as after a function returned its argument.
    const bool must_be_kept = arguments[i].use_count() > 1 || arguments[i]->IsInFile();
    if (function.written[i] && must_be_kept) arguments[i] = arguments[i]->Copy();
    if (function.written[i]) arguments[i]->allocation.Release();  // A result takes over its memory.
  }
  Arrays results;
  try {
    results = function.Run(std::move(arguments));
  } catch (const Interrupted&) {
    // Return no error: JAX would raise it before the interrupt, and `except KeyboardInterrupt` would miss it.
  }
  for (size_t i = 0; i < function.results.size(); ++i) {
    PJRT_Memory* memory = args.executable->device->MemoryOfKind(function.result_memories[i]);
    args.output_lists[0][i] =
        results.empty() ? new PJRT_Buffer(function.results[i], memory) : new PJRT_Buffer(std::move(results[i]), memory);
  }
  if (args.device_complete_events) args.device_complete_events[0] = ReadyEvent();
}

// PJRT calls this twice: first for the size, and then for the bytes.
void GetOptimizedProgram(PJRT_Executable& executable, PJRT_Program& program) {
  const auto& [code, format] = executable.optimized.Get([&] { return executable.function->Optimized(); });
  Expose(format, program.format, program.format_size);
  if (program.code) std::memcpy(program.code, code.data(), code.size());
  program.code_size = code.size();
}

const std::vector<PJRT_NamedValue>& CostsOf(PJRT_Executable& executable) {
  return executable.named_costs.Get([&] {
    std::vector<PJRT_NamedValue> values;
    for (const auto& [name, cost] : executable.costs.Get([&] { return executable.function->Costs(); })) {
      PJRT_NamedValue& value = values.emplace_back();
      value.struct_size = PJRT_NamedValue_STRUCT_SIZE;
      Expose(name, value.name, value.name_size);
      value.type = PJRT_NamedValue_kFloat;
      value.float_value = cost;
      value.value_size = 1;
    }
    return values;
  });
}

void GetMemoryStats(PJRT_Executable_GetCompiledMemoryStats_Args& args) {
  std::map<std::string, int64_t> bytes = args.executable->function->MemoryUse();
  args.generated_code_size_in_bytes = bytes["generated_code"];
  args.argument_size_in_bytes = bytes["argument"];
  args.output_size_in_bytes = bytes["output"];
  args.alias_size_in_bytes = bytes["alias"];
  args.temp_size_in_bytes = bytes["temp"];
  args.peak_memory_in_bytes = bytes["argument"] + bytes["output"] + bytes["temp"] - bytes["alias"];
  args.host_generated_code_size_in_bytes = args.host_argument_size_in_bytes = args.host_output_size_in_bytes = 0;
  args.host_alias_size_in_bytes = args.host_temp_size_in_bytes = 0;
}

void GetAssignment(PJRT_LoadedExecutable_GetDeviceAssignment_Args& args) {
  Expose(kAssignment, args.serialized_bytes, args.serialized_bytes_size);
  args.serialized_device_assignment = nullptr;
  args.serialized_device_assignment_deleter = [](PJRT_DeviceAssignmentSerialized*) {};
}

}  // namespace

void AddExecutableEntries(PJRT_Api& api) {
  api.PJRT_Client_Compile = ENTRY(Compile(args));
  api.PJRT_LoadedExecutable_Execute = ENTRY(Execute(args));
  api.PJRT_LoadedExecutable_Destroy = ENTRY(delete args.executable);
  api.PJRT_LoadedExecutable_Delete = ENTRY(args.executable->deleted = true);
  api.PJRT_LoadedExecutable_IsDeleted = ENTRY(args.is_deleted = args.executable->deleted);
  api.PJRT_LoadedExecutable_GetExecutable =
      ENTRY(args.executable = new PJRT_Executable(args.loaded_executable->function));
  api.PJRT_LoadedExecutable_GetDeviceAssignment = ENTRY(GetAssignment(args));
  api.PJRT_LoadedExecutable_AddressableDevices =
      ENTRY(Expose(args.executable->device->as_list, args.addressable_devices, args.num_addressable_devices));

  api.PJRT_Executable_Destroy = ENTRY(delete args.executable);
  api.PJRT_Executable_Name =
      ENTRY(Expose(args.executable->function->name, args.executable_name, args.executable_name_size));
  api.PJRT_Executable_Fingerprint = ENTRY(
      Expose(args.executable->function->fingerprint, args.executable_fingerprint, args.executable_fingerprint_size));
  api.PJRT_Executable_NumReplicas = ENTRY(args.num_replicas = 1);
  api.PJRT_Executable_NumPartitions = ENTRY(args.num_partitions = 1);
  api.PJRT_Executable_NumOutputs = ENTRY(args.num_outputs = args.executable->types.size());
  api.PJRT_Executable_OutputElementTypes =
      ENTRY(args.output_types = args.executable->types.data(), args.num_output_types = args.executable->types.size());
  api.PJRT_Executable_OutputDimensions =
      ENTRY(args.dims = args.executable->dims.data(), Expose(args.executable->ranks, args.dim_sizes, args.num_outputs));
  api.PJRT_Executable_OutputMemoryKinds =
      ENTRY(args.memory_kind_sizes = args.executable->memory_kind_sizes.data(),
            Expose(args.executable->memory_kinds, args.memory_kinds, args.num_outputs));
  api.PJRT_Executable_OptimizedProgram = ENTRY(GetOptimizedProgram(*args.executable, *args.program));
  api.PJRT_Executable_GetCostAnalysis = ENTRY(Expose(CostsOf(*args.executable), args.properties, args.num_properties));
  api.PJRT_Executable_GetCompiledMemoryStats = ENTRY(GetMemoryStats(args));
  api.PJRT_Executable_SizeOfGeneratedCodeInBytes = ENTRY(args.size_in_bytes = 0);
  api.PJRT_Executable_Serialize =
      ENTRY(throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                        "an NPU executable is compiled on its first call, so it cannot be serialised: use jax.export"));
}

}  // namespace jax_npu
