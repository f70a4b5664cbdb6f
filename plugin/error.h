// Errors as C++ throws them and as PJRT returns them.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "pjrt_c_api.h"

struct PJRT_Error {
  PJRT_Error_Code code;
  std::string message;
};

namespace jax_npu {

struct Error : std::runtime_error {
  Error(PJRT_Error_Code code, const std::string& message) : std::runtime_error(message), code(code) {}
  PJRT_Error_Code code;
};

// Thrown when a Python exception, such as that of Ctrl-C, is pending. Python raises it once the call has returned.
struct Interrupted : Error {
  Interrupted() : Error(PJRT_Error_Code_CANCELLED, "interrupted") {}
};

// Describes the exception that is being handled. Call it inside a catch block.
PJRT_Error DescribeCurrentException();

}  // namespace jax_npu
