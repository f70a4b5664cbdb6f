#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "device.h"
#include "function.h"

struct PJRT_Client {
  PJRT_Device device;
};

namespace jax_npu {

// What the Python side supplies before JAX creates a client.
struct Frontend {
  std::string version;
  std::string device_kind;
  std::array<int64_t, 3> stablehlo_version;
  std::function<std::shared_ptr<Function>(const std::string& code, const std::string& options)> compile;
};

Frontend& TheFrontend();

}  // namespace jax_npu
