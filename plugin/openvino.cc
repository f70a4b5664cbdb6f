#include "openvino.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chain.h"
#include "counters.h"
#include "openvino/c/ov_common.h"
#include "openvino/c/ov_compiled_model.h"
#include "openvino/c/ov_core.h"
#include "openvino/c/ov_infer_request.h"
#include "openvino/c/ov_model.h"
#include "openvino/c/ov_node.h"
#include "openvino/c/ov_remote_context.h"
#include "openvino/c/ov_shape.h"
#include "openvino/c/ov_tensor.h"
#include "os.h"

namespace jax_npu::openvino {
// The functions that we use, with the types that OpenVINO's headers give them. Nothing links to the library.
struct Functions {
  void* library;

#define OV_FUNCTION(name) \
  decltype(&ov_##name) name = reinterpret_cast<decltype(&ov_##name)>(FindSymbol(library, "ov_" #name))
  OV_FUNCTION(get_last_err_msg);
  OV_FUNCTION(free);
  OV_FUNCTION(core_create);
  OV_FUNCTION(core_free);
  OV_FUNCTION(core_set_property);
  OV_FUNCTION(core_get_property);
  OV_FUNCTION(core_read_model_from_memory_buffer);
  OV_FUNCTION(core_compile_model);
  OV_FUNCTION(model_free);
  OV_FUNCTION(core_import_model);
  OV_FUNCTION(core_get_default_context);
  OV_FUNCTION(remote_context_create_host_tensor);
  OV_FUNCTION(remote_context_free);
  OV_FUNCTION(compiled_model_input_by_index);
  OV_FUNCTION(const_port_get_shape);
  OV_FUNCTION(port_get_element_type);
  OV_FUNCTION(output_const_port_free);
  OV_FUNCTION(compiled_model_inputs_size);
  OV_FUNCTION(compiled_model_outputs_size);
  OV_FUNCTION(compiled_model_create_infer_request);
  OV_FUNCTION(compiled_model_free);
  OV_FUNCTION(infer_request_get_input_tensor_by_index);
  OV_FUNCTION(infer_request_get_output_tensor_by_index);
  OV_FUNCTION(infer_request_set_input_tensor_by_index);
  OV_FUNCTION(infer_request_set_output_tensor_by_index);
  OV_FUNCTION(infer_request_infer);
  OV_FUNCTION(infer_request_free);
  OV_FUNCTION(tensor_create);
  OV_FUNCTION(tensor_create_from_host_ptr);
  OV_FUNCTION(tensor_get_element_type);
  OV_FUNCTION(tensor_get_shape);
  OV_FUNCTION(tensor_get_byte_size);
  OV_FUNCTION(tensor_data);
  OV_FUNCTION(tensor_free);
  OV_FUNCTION(shape_free);
#undef OV_FUNCTION

  void Check(ov_status_e status) const {
    if (status == OK) return;
    const std::unique_ptr<const char, void (*)(const char*)> message(get_last_err_msg(), free);
    throw DeviceError(message ? message.get() : "OpenVINO status " + std::to_string(status));
  }

  // Calls a function whose last parameter receives a new handle.
  template <typename T, typename Create, typename... Args>
  std::shared_ptr<T> Own(void (*release)(T*), Create create, Args... args) const {
    T* handle = nullptr;
    Check(create(args..., &handle));
    return {handle, release};
  }
};

namespace {

PJRT_Buffer_Type BufferType(ov_element_type_e type) {
  if (type == F32) return PJRT_Buffer_Type_F32;
  if (type == F16) return PJRT_Buffer_Type_F16;
  if (type == BF16) return PJRT_Buffer_Type_BF16;
  if (type == I32) return PJRT_Buffer_Type_S32;
  if (type == I8) return PJRT_Buffer_Type_S8;
  // The NPU's driver has no boolean ports, and reports them as bytes.
  return type == BOOLEAN || type == U8 ? PJRT_Buffer_Type_U8 : PJRT_Buffer_Type_INVALID;
}

using GetTensor = decltype(Functions::infer_request_get_input_tensor_by_index);
using SetTensor = decltype(Functions::infer_request_set_input_tensor_by_index);

// Replaces a port's tensor by one of the same type and shape that lies in `memory`.
void MoveTensor(const Functions& ov, ov_infer_request_t* request, size_t index, GetTensor get, SetTensor set,
                void* memory) {
  const auto given = ov.Own(ov.tensor_free, get, request, index);
  ov_element_type_e type{};
  ov_shape_t dims{};
  ov.Check(ov.tensor_get_element_type(given.get(), &type));
  ov.Check(ov.tensor_get_shape(given.get(), &dims));
  const std::unique_ptr<ov_shape_t, decltype(ov.shape_free)> release_dims(&dims, ov.shape_free);
  ov.Check(set(request, index, ov.Own(ov.tensor_free, ov.tensor_create_from_host_ptr, type, dims, memory).get()));
}

// Returns a port's tensor, which it replaces unless it is page-aligned.
// The NPU's own tensors are page-aligned driver memory, which every generation reads in place.
Port AlignedTensor(const Functions& ov, ov_infer_request_t* request, size_t index, GetTensor get, SetTensor set) {
  const auto given = ov.Own(ov.tensor_free, get, request, index);
  void* data = nullptr;
  ov_element_type_e type{};
  size_t size = 0;
  ov.Check(ov.tensor_data(given.get(), &data));
  ov.Check(ov.tensor_get_element_type(given.get(), &type));
  ov.Check(ov.tensor_get_byte_size(given.get(), &size));
  if (reinterpret_cast<uintptr_t>(data) % kPageBytes == 0)
    return {Counted({given, static_cast<std::byte*>(data)}, size), size, BufferType(type)};

  Bytes pages = Allocate(size, kPageBytes);
  MoveTensor(ov, request, index, get, set, pages.get());
  return {Counted(pages, size), size, BufferType(type)};
}

// A view of a host tensor is neither copied nor imported by the NPU's plugin.
void SetInPlace(const Functions& ov, const ov_compiled_model_t* model, ov_infer_request_t* request, size_t index,
                const Port& memory) {
  const auto port = ov.Own(ov.output_const_port_free, ov.compiled_model_input_by_index, model, index);
  ov_element_type_e type{};
  ov_shape_t dims{};
  ov.Check(ov.port_get_element_type(port.get(), &type));
  const std::unique_ptr<ov_shape_t, decltype(ov.shape_free)> release_dims(&dims, ov.shape_free);
  // The emulator's ports for large weights have no shape: they are flat, and of any length.
  const bool has_shape = ov.const_port_get_shape(port.get(), &dims) == OK;
  int64_t length = memory.size / Shape{memory.type, {}}.ElementBytes();
  const auto view = ov.Own(ov.tensor_free, ov.tensor_create_from_host_ptr, type,
                           has_shape ? dims : ov_shape_t{1, &length}, memory.data.get());
  size_t size = 0;
  ov.Check(ov.tensor_get_byte_size(view.get(), &size));
  if (size != memory.size) throw WrongPorts();
  ov.Check(ov.infer_request_set_input_tensor_by_index(request, index, view.get()));
}

}  // namespace

void Request::Infer() const {
  if (handle) functions->Check(functions->infer_request_infer(handle.get()));
  for (const Request& piece : pieces) piece.Infer();
}

void Request::ReadFrom(size_t input, const void* memory) const {
  MoveTensor(*functions, handle.get(), input, functions->infer_request_get_input_tensor_by_index,
             functions->infer_request_set_input_tensor_by_index, const_cast<void*>(memory));
}

void Request::WriteTo(size_t output, void* memory) const {
  MoveTensor(*functions, handle.get(), output, functions->infer_request_get_output_tensor_by_index,
             functions->infer_request_set_output_tensor_by_index, memory);
}

PJRT_Buffer_Type CompiledModel::InputType(size_t index) const {
  if (chain) return chain->InputType(index);
  const Functions& ov = *functions;
  const auto port = ov.Own(ov.output_const_port_free, ov.compiled_model_input_by_index, handle.get(), index);
  ov_element_type_e type{};
  ov.Check(ov.port_get_element_type(port.get(), &type));
  return BufferType(type);
}

Port CompiledModel::NewMemory(const Shape& shape) const {
  const Functions& ov = *functions;
  const size_t size = shape.Bytes();
  if (!has_driver) return {Counted(Allocate(size, kPageBytes), size), size, shape.type};
  int64_t length = size;
  const auto context = ov.Own(ov.remote_context_free, ov.core_get_default_context, core.get(), "NPU");
  const auto tensor =
      ov.Own(ov.tensor_free, ov.remote_context_create_host_tensor, context.get(), U8, ov_shape_t{1, &length});
  void* data = nullptr;
  ov.Check(ov.tensor_data(tensor.get(), &data));
  // The core must outlast the tensor, whose code is in a library that the core has loaded.
  const auto owner = std::make_shared<std::pair<Core, std::shared_ptr<ov_tensor_t>>>(core, tensor);
  return {Counted({owner, static_cast<std::byte*>(data)}, size), size, shape.type};
}

Request CompiledModel::NewRequest(const std::vector<Port>& given) const {
  if (chain) return chain->NewRequest(given);
  const Functions& ov = *functions;
  Request request{
      functions, {}, {}, ov.Own(ov.infer_request_free, ov.compiled_model_create_infer_request, handle.get())};
  size_t inputs = 0, outputs = 0;
  ov.Check(ov.compiled_model_inputs_size(handle.get(), &inputs));
  ov.Check(ov.compiled_model_outputs_size(handle.get(), &outputs));
  if (inputs != given.size()) throw WrongPorts();
  for (size_t i = 0; i < inputs; ++i) {
    if (given[i].data) {
      SetInPlace(ov, handle.get(), request.handle.get(), i, request.inputs.emplace_back(given[i]));
      continue;
    }
    request.inputs.push_back(AlignedTensor(ov, request.handle.get(), i, ov.infer_request_get_input_tensor_by_index,
                                           ov.infer_request_set_input_tensor_by_index));
  }
  for (size_t i = 0; i < outputs; ++i) {
    request.outputs.push_back(AlignedTensor(ov, request.handle.get(), i, ov.infer_request_get_output_tensor_by_index,
                                            ov.infer_request_set_output_tensor_by_index));
  }
  return request;
}

Device::Device(const std::string& library, std::string name) : name_(std::move(name)) {
  static const Functions ov{OpenLibrary(library)};
  functions_ = &ov;
  core_ = ov.Own(ov.core_free, ov.core_create);
}

std::string Device::Get(const std::string& property) const {
  char* value = nullptr;
  functions_->Check(functions_->core_get_property(core_.get(), name_.c_str(), property.c_str(), &value));
  return std::unique_ptr<const char, void (*)(const char*)>(value, functions_->free).get();
}

void Device::Set(const std::string& property, const std::string& value) const {
  functions_->Check(functions_->core_set_property(core_.get(), name_.c_str(), property.c_str(), value.c_str()));
}

CompiledModel Device::Compile(std::string_view files) const {
  const Functions& ov = *functions_;
  const std::string_view xml = files.substr(0, files.find('\0'));
  const std::string_view bin = files.substr(std::min(xml.size() + 1, files.size()));
  int64_t size = bin.size();
  const auto weights = ov.Own(ov.tensor_free, ov.tensor_create, U8, ov_shape_t{1, &size});
  void* data = nullptr;
  ov.Check(ov.tensor_data(weights.get(), &data));
  bin.copy(static_cast<char*>(data), bin.size());
  const auto model =
      ov.Own(ov.model_free, ov.core_read_model_from_memory_buffer, core_.get(), xml.data(), xml.size(), weights.get());
  return {functions_, core_, false, Counted(nullptr, files.size()),
          ov.Own(ov.compiled_model_free, ov.core_compile_model, core_.get(), model.get(), name_.c_str(), size_t{0})};
}

CompiledModel Device::Import(const std::string& path) const {
  const Functions& ov = *functions_;
  // The blob must last as long as the model, since a driver that can import memory reads the weights where they lie.
  size_t size = 0;
  const Bytes blob = MapFile(path, size);
  const char* content = reinterpret_cast<char*>(blob.get());
  const auto model = ov.Own(ov.compiled_model_free, ov.core_import_model, core_.get(), content, size, name_.c_str());
  ReleasePages(blob.get(), size);
  return {functions_, core_, true, Counted(blob, size), model};
}

}  // namespace jax_npu::openvino
