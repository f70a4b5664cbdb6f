// The PJRT function table. Each PJRT object's file fills in its own entries.
#pragma once

#include <cstddef>

#include "error.h"
#include "pjrt_c_api.h"

// An entry point whose body is the given statements, over `args`. Exceptions become PJRT errors.
#define ENTRY(...)                                                \
  [](auto* pointer) -> PJRT_Error* {                              \
    try {                                                         \
      [[maybe_unused]] auto& args = *pointer;                     \
      __VA_ARGS__;                                                \
      return nullptr;                                             \
    } catch (...) {                                               \
      return new PJRT_Error(jax_npu::DescribeCurrentException()); \
    }                                                             \
  }

namespace jax_npu {

const PJRT_Api& Api();

void AddErrorEntries(PJRT_Api& api);
void AddEventEntries(PJRT_Api& api);
void AddClientEntries(PJRT_Api& api);
void AddDeviceEntries(PJRT_Api& api);
void AddBufferEntries(PJRT_Api& api);
void AddExecutableEntries(PJRT_Api& api);

// PJRT returns strings and arrays as a pointer and a size. `items` must outlive the call.
template <typename Items, typename Pointer>
void Expose(const Items& items, Pointer& data, size_t& size) {
  data = items.data();
  size = items.size();
}

}  // namespace jax_npu
