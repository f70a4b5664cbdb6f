// What `jax_npu.stats`, `jax_npu.profile` and `device.memory_stats` report.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace jax_npu {

// The bytes that launches have copied. Each thread also counts its own, so that they can be put down to its function.
struct CopiedBytes {
  void operator+=(uint64_t size) { total += size, by_this_thread += size; }
  operator uint64_t() const { return total; }

  std::atomic<uint64_t> total{0};
  static inline thread_local uint64_t by_this_thread = 0;
};

struct Counters {
  std::atomic<uint64_t> region_calls{0}, host_fallbacks{0}, host_checks{0}, device_flops{0}, device_bytes{0};
  CopiedBytes bytes_copied;
};
inline Counters counters;

// The memory of arrays, device copies, ports and blobs. Only `bytes` ever falls.
struct MemoryCounters {
  std::atomic<uint64_t> bytes{0}, peak_bytes{0}, allocations{0}, largest_allocation{0};
};
inline MemoryCounters memory_use;

// Counts in `memory_use` until it is released or destroyed.
class Allocation {
 public:
  explicit Allocation(size_t size);
  Allocation(const Allocation&) = delete;
  ~Allocation() { Release(); }
  void Release() { memory_use.bytes -= size_.exchange(0); }

 private:
  std::atomic<size_t> size_;
};

// The same memory, which counts in `device_bytes` and `memory_use` for as long as the result is held.
std::shared_ptr<std::byte> Counted(std::shared_ptr<std::byte> memory, size_t size);
// Like Counted, for memory that an array owns, and that `memory_use` therefore has already.
std::shared_ptr<std::byte> Borrowed(std::shared_ptr<std::byte> memory, size_t size);

// The nanoseconds of launches. A Stopwatch on them also tells its own thread how long its launch took.
struct LaunchTimes {
  std::atomic<uint64_t> nanoseconds{0};

  static inline std::atomic<int> under_way{0};  // In all functions.
  // The seconds of this thread's latest launch, or 0 if it may have queued behind another thread's.
  static inline thread_local double latest_seconds = 0;
};

// The calls of all functions of one name, and their nanoseconds. The rest of `total` was spent on the host.
struct Times {
  std::atomic<uint64_t> calls{0}, launches{0}, total{0};
  LaunchTimes device;
  std::atomic<uint64_t> copies{0}, checks{0}, compiles{0};
  std::atomic<uint64_t> host_instead{0};  // What the host would have taken for the launches. It is no part of `total`.
  std::atomic<uint64_t> calls_meanwhile{0};  // Those that the host answered while regions compiled in the background.
  std::atomic<uint64_t> bytes_copied{0};
  std::atomic<uint64_t> device_flops{0}, host_flops{0};  // A call of a region counts for the side that answered it.
};
Times& TimesOf(const std::string& name);
// For each name of a function, the fields of its Times by their names.
std::map<std::string, std::map<std::string, uint64_t>> AllTimes();

// Adds its own lifetime to a field of Times.
class Stopwatch {
 public:
  explicit Stopwatch(std::atomic<uint64_t>& nanoseconds) : nanoseconds_(nanoseconds) {}
  explicit Stopwatch(LaunchTimes& launches);
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch();

 private:
  std::atomic<uint64_t>& nanoseconds_;
  const bool is_launch_ = false, is_first_in_line_ = false;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace jax_npu
