// OpenVINO, through the C library of the installed wheel. It is opened at run time, so one build serves many releases.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "array.h"

namespace jax_npu::openvino {

struct Functions;
using Handle = std::shared_ptr<void>;

// An infer request on page-aligned tensors that last as long as it does. It serves one call at a time.
struct Request {
  void Infer() const;

  const Functions* functions;
  std::vector<Bytes> inputs, outputs;
  Handle handle;
};

struct CompiledModel {
  Request NewRequest() const;

  const Functions* functions;
  Handle core;
  Bytes blob;  // Of a model that was imported.
  Handle handle;
};

class Device {
 public:
  Device(const std::string& library, std::string name, const std::map<std::string, std::string>& properties);

  // `files` is a model's XML, a zero byte, and its weights.
  CompiledModel Compile(std::string_view files) const;
  CompiledModel Import(std::string_view blob) const;

 private:
  const Functions* functions_;
  std::string name_;
  Handle core_;
};

}  // namespace jax_npu::openvino
