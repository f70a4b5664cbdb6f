// What `jax_npu.stats` and `jax_npu.profile` report.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace jax_npu {

struct Counters {
  std::atomic<uint64_t> region_calls{0}, host_fallbacks{0}, host_checks{0}, device_flops{0};
  std::atomic<uint64_t> bytes_copied{0}, device_bytes{0};
};
inline Counters counters;

// The same memory, which counts in `device_bytes` for as long as the result is held.
std::shared_ptr<std::byte> Counted(std::shared_ptr<std::byte> memory, size_t size);

// The calls of all functions of one name, and their nanoseconds. The rest of `total` was spent on the host.
struct Times {
  std::atomic<uint64_t> calls{0}, launches{0}, total{0}, device{0}, copies{0}, checks{0}, compiles{0};
};
Times& TimesOf(const std::string& name);
// For each name, the fields of its Times in their order.
std::map<std::string, std::vector<uint64_t>> AllTimes();

// Adds its own lifetime to a field of Times.
class Stopwatch {
 public:
  explicit Stopwatch(std::atomic<uint64_t>& nanoseconds) : nanoseconds_(nanoseconds) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch() { nanoseconds_ += (std::chrono::steady_clock::now() - start_) / std::chrono::nanoseconds(1); }

 private:
  std::atomic<uint64_t>& nanoseconds_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace jax_npu
