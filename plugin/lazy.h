#pragma once

#include <mutex>
#include <optional>
#include <utility>

namespace jax_npu {

// A value made on first use. Unlike std::call_once it holds no lock meanwhile: making it may need the GIL, which a
// thread waiting for the lock may have. So two threads may both make it, and the first to finish wins.
template <typename Value>
class Lazy {
 public:
  template <typename Make>
  const Value& Get(Make make) {
    if (std::lock_guard lock(mutex_); value_) return *value_;
    Value made = make();
    std::lock_guard lock(mutex_);
    if (!value_) value_ = std::move(made);
    return *value_;
  }

 private:
  std::mutex mutex_;
  std::optional<Value> value_;
};

}  // namespace jax_npu
