#pragma once

#include <atomic>
#include <cstdint>

namespace jax_npu {

// A base class that counts the objects alive, for the tests of leaks.
template <typename Counted>
struct Census {
  Census() { ++alive; }
  Census(const Census&) = delete;
  ~Census() { --alive; }
  static inline std::atomic<int64_t> alive{0};
};

}  // namespace jax_npu
