// OpenVINO, through the C library of the installed wheel. It is opened at run time, so one build serves many releases.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "array.h"
#include "openvino/c/ov_compiled_model.h"
#include "openvino/c/ov_core.h"
#include "openvino/c/ov_infer_request.h"

namespace jax_npu::openvino {

struct Chain;
struct Functions;
using Core = std::shared_ptr<ov_core_t>;

// OpenVINO or the device has failed. No other error is blamed on the device.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct WrongPorts : DeviceError {
  WrongPorts() : DeviceError("the compiled model has other ports than the region that it was compiled from") {}
};

struct Port {
  Bytes data;
  size_t size = 0;
  PJRT_Buffer_Type type = PJRT_Buffer_Type_INVALID;  // INVALID if no region has ports of this type.
};

// An infer request on page-aligned tensors that last as long as it does. It serves one call at a time.
struct Request {
  void Infer() const;
  // These make the next inference use the caller's memory, which must have the port's type and size.
  void ReadFrom(size_t input, const void* memory) const;
  void WriteTo(size_t output, void* memory) const;

  const Functions* functions;
  std::vector<Port> inputs, outputs;
  std::shared_ptr<ov_infer_request_t> handle;
  std::vector<Request> pieces{};  // A chain's request has these in place of a handle.
};

struct CompiledModel {
  // The request reads each of the `given` inputs in place. It gets memory of its own for those that have no data.
  Request NewRequest(const std::vector<Port>& given) const;
  PJRT_Buffer_Type InputType(size_t index) const;
  // Memory that every model of this device can read in place: the driver's host tensor, or else plain pages.
  Port NewMemory(const Shape& shape) const;
  // The core whose driver owns such memory, or null if the device has no driver.
  const ov_core_t* Driver() const { return has_driver ? core.get() : nullptr; }

  const Functions* functions;
  Core core;
  bool has_driver;
  Bytes blob;  // It is null, and only counts the model's bytes, unless the model was imported.
  std::shared_ptr<ov_compiled_model_t> handle;
  std::shared_ptr<const Chain> chain{};  // If it is set, it takes the place of the blob and the handle.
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
