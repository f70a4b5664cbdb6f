// OpenVINO, through the C library of the installed wheel. It is opened at run time, so one build serves many releases.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "array.h"
#include "openvino/c/ov_compiled_model.h"
#include "openvino/c/ov_core.h"
#include "openvino/c/ov_infer_request.h"

namespace jax_npu::openvino {

struct Functions;
using Core = std::shared_ptr<ov_core_t>;

struct Port {
  Bytes data;
  size_t size;
  PJRT_Buffer_Type type;  // INVALID if no region has ports of this type.
};

// An infer request on page-aligned tensors that last as long as it does. It serves one call at a time.
struct Request {
  void Infer() const;

  const Functions* functions;
  std::vector<Port> inputs, outputs;
  std::shared_ptr<ov_infer_request_t> handle;
};

struct CompiledModel {
  Request NewRequest() const;

  const Functions* functions;
  Core core;
  Bytes blob;  // The bytes of an imported model, which must outlive it.
  std::shared_ptr<ov_compiled_model_t> handle;
};

class Device {
 public:
  Device(const std::string& library, std::string name);

  std::string Get(const std::string& property) const;
  void Set(const std::string& property, const std::string& value) const;
  // Lets go of OpenVINO's core, and returns it. Every later use of the device throws.
  Core Close() { return std::move(core_); }
  bool IsClosed() const { return !core_; }

  // `files` is a model's XML, a zero byte, and its weights.
  CompiledModel Compile(std::string_view files) const;
  CompiledModel Import(const std::string& path) const;

 private:
  const Functions* functions_;
  std::string name_;
  Core core_;
};

}  // namespace jax_npu::openvino
