#include "openvino.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "os.h"

namespace jax_npu::openvino {
namespace {

constexpr int kBoolean = 1, kF16 = 3, kF32 = 4, kI32 = 9, kU8 = 16;  // In ov_element_type_e.

struct Dims {  // ov_shape_t
  int64_t rank;
  int64_t* dims;
};

}  // namespace

// The part of openvino/c/openvino.h that we use, with opaque handles as void*. An int result is 0 or an error code.
struct Functions {
  void* library;

#define OV_FUNCTION(Result, name, ...) \
  Result (*name)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(FindSymbol(library, "ov_" #name))
  OV_FUNCTION(const char*, get_last_err_msg);
  OV_FUNCTION(void, free, const char*);
  OV_FUNCTION(int, core_create, void**);
  OV_FUNCTION(void, core_free, void*);
  OV_FUNCTION(int, core_set_property, void*, const char*, ...);
  OV_FUNCTION(int, core_get_property, void*, const char*, const char*, char**);
  OV_FUNCTION(int, core_read_model_from_memory_buffer, void*, const char*, size_t, void*, void**);
  OV_FUNCTION(int, core_compile_model, void*, void*, const char*, size_t, void**, ...);
  OV_FUNCTION(void, model_free, void*);
  OV_FUNCTION(int, core_import_model, void*, const char*, size_t, const char*, void**);
  OV_FUNCTION(int, compiled_model_inputs_size, void*, size_t*);
  OV_FUNCTION(int, compiled_model_outputs_size, void*, size_t*);
  OV_FUNCTION(int, compiled_model_create_infer_request, void*, void**);
  OV_FUNCTION(void, compiled_model_free, void*);
  OV_FUNCTION(int, infer_request_get_input_tensor_by_index, void*, size_t, void**);
  OV_FUNCTION(int, infer_request_get_output_tensor_by_index, void*, size_t, void**);
  OV_FUNCTION(int, infer_request_set_input_tensor_by_index, void*, size_t, void*);
  OV_FUNCTION(int, infer_request_set_output_tensor_by_index, void*, size_t, void*);
  OV_FUNCTION(int, infer_request_infer, void*);
  OV_FUNCTION(void, infer_request_free, void*);
  OV_FUNCTION(int, tensor_create, int, Dims, void**);
  OV_FUNCTION(int, tensor_create_from_host_ptr, int, Dims, void*, void**);
  OV_FUNCTION(int, tensor_get_element_type, void*, int*);
  OV_FUNCTION(int, tensor_get_shape, void*, Dims*);
  OV_FUNCTION(int, tensor_get_byte_size, void*, size_t*);
  OV_FUNCTION(int, tensor_data, void*, void**);
  OV_FUNCTION(void, tensor_free, void*);
  OV_FUNCTION(int, shape_free, Dims*);
#undef OV_FUNCTION

  void Check(int status) const {
    if (status == 0) return;
    const std::unique_ptr<const char, void (*)(const char*)> message(get_last_err_msg(), free);
    throw std::runtime_error(message ? message.get() : "OpenVINO status " + std::to_string(status));
  }

  // Calls a function whose last parameter receives a new handle.
  template <typename Create, typename... Args>
  Handle Own(void (*release)(void*), Create create, Args... args) const {
    void* handle = nullptr;
    Check(create(args..., &handle));
    return {handle, release};
  }
};

namespace {

PJRT_Buffer_Type BufferType(int type) {
  if (type == kF32) return PJRT_Buffer_Type_F32;
  if (type == kF16) return PJRT_Buffer_Type_F16;
  if (type == kI32) return PJRT_Buffer_Type_S32;
  // The NPU's driver has no boolean ports, and reports them as bytes.
  return type == kBoolean || type == kU8 ? PJRT_Buffer_Type_PRED : PJRT_Buffer_Type_INVALID;
}

// The NPU's own tensors are page-aligned driver memory, which every generation reads in place. Others are replaced.
Port AlignedTensor(const Functions& ov, void* request, size_t index, int (*get)(void*, size_t, void**),
                   int (*set)(void*, size_t, void*)) {
  const Handle given = ov.Own(ov.tensor_free, get, request, index);
  void* data = nullptr;
  int type = 0;
  size_t size = 0;
  ov.Check(ov.tensor_data(given.get(), &data));
  ov.Check(ov.tensor_get_element_type(given.get(), &type));
  ov.Check(ov.tensor_get_byte_size(given.get(), &size));
  if (reinterpret_cast<uintptr_t>(data) % kPageBytes == 0)
    return {{given, static_cast<std::byte*>(data)}, size, BufferType(type)};

  Dims dims{};
  ov.Check(ov.tensor_get_shape(given.get(), &dims));
  const std::unique_ptr<Dims, int (*)(Dims*)> release_dims(&dims, ov.shape_free);
  Bytes pages = Allocate(size, kPageBytes);
  ov.Check(set(request, index, ov.Own(ov.tensor_free, ov.tensor_create_from_host_ptr, type, dims, pages.get()).get()));
  return {pages, size, BufferType(type)};
}

}  // namespace

void Request::Infer() const { functions->Check(functions->infer_request_infer(handle.get())); }

Request CompiledModel::NewRequest() const {
  const Functions& ov = *functions;
  Request request{
      functions, {}, {}, ov.Own(ov.infer_request_free, ov.compiled_model_create_infer_request, handle.get())};
  size_t inputs = 0, outputs = 0;
  ov.Check(ov.compiled_model_inputs_size(handle.get(), &inputs));
  ov.Check(ov.compiled_model_outputs_size(handle.get(), &outputs));
  for (size_t i = 0; i < inputs; ++i) {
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
  const Handle weights = ov.Own(ov.tensor_free, ov.tensor_create, kU8, Dims{1, &size});
  void* data = nullptr;
  ov.Check(ov.tensor_data(weights.get(), &data));
  bin.copy(static_cast<char*>(data), bin.size());
  const Handle model =
      ov.Own(ov.model_free, ov.core_read_model_from_memory_buffer, core_.get(), xml.data(), xml.size(), weights.get());
  return {functions_, core_, nullptr,
          ov.Own(ov.compiled_model_free, ov.core_compile_model, core_.get(), model.get(), name_.c_str(), size_t{0})};
}

CompiledModel Device::Import(const std::string& path) const {
  const Functions& ov = *functions_;
  // The blob must last as long as the model, since a driver that can import memory reads the weights where they lie.
  size_t size = 0;
  const Bytes blob = MapFile(path, size);
  const char* content = reinterpret_cast<char*>(blob.get());
  const Handle model = ov.Own(ov.compiled_model_free, ov.core_import_model, core_.get(), content, size, name_.c_str());
  ReleasePages(blob.get(), size);
  return {functions_, core_, blob, model};
}

}  // namespace jax_npu::openvino
