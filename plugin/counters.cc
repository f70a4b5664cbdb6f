#include "counters.h"

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace jax_npu {
namespace {

struct Ledger {
  std::mutex mutex;
  std::map<std::string, Times> times;
};
Ledger& ledger = *new Ledger();  // Never destroyed, since calls may outlive static destructors.

void RaiseTo(std::atomic<uint64_t>& highest, uint64_t value) {
  uint64_t seen = highest;
  while (seen < value && !highest.compare_exchange_weak(seen, value)) continue;
}

}  // namespace

Allocation::Allocation(size_t size) : size_(size) {
  ++memory_use.allocations;
  RaiseTo(memory_use.peak_bytes, memory_use.bytes += size);
  RaiseTo(memory_use.largest_allocation, size);
}

std::shared_ptr<std::byte> Counted(std::shared_ptr<std::byte> memory, size_t size) {
  std::byte* const data = memory.get();
  const auto owner = std::make_shared<std::pair<std::shared_ptr<std::byte>, Allocation>>(std::move(memory), size);
  return Borrowed({owner, data}, size);
}

std::shared_ptr<std::byte> Borrowed(std::shared_ptr<std::byte> memory, size_t size) {
  counters.device_bytes += size;
  std::byte* const data = memory.get();
  return {data, [memory = std::move(memory), size](std::byte*) { counters.device_bytes -= size; }};
}

Times& TimesOf(const std::string& name) {
  std::lock_guard lock(ledger.mutex);
  return ledger.times[name];
}

std::map<std::string, std::map<std::string, uint64_t>> AllTimes() {
  std::map<std::string, std::map<std::string, uint64_t>> all;
  std::lock_guard lock(ledger.mutex);
  for (const auto& [name, each] : ledger.times) {
    all[name] = {{"calls", each.calls},
                 {"launches", each.launches},
                 {"total", each.total},
                 {"device", each.device.nanoseconds},
                 {"copies", each.copies},
                 {"checks", each.checks},
                 {"compiles", each.compiles},
                 {"host_instead", each.host_instead},
                 {"calls_meanwhile", each.calls_meanwhile},
                 {"bytes_copied", each.bytes_copied},
                 {"device_flops", each.device_flops},
                 {"host_flops", each.host_flops}};
  }
  return all;
}

Stopwatch::Stopwatch(LaunchTimes& launches)
    : nanoseconds_(launches.nanoseconds), is_launch_(true), is_first_in_line_(LaunchTimes::under_way++ == 0) {}

Stopwatch::~Stopwatch() {
  const auto elapsed = std::chrono::steady_clock::now() - start_;
  nanoseconds_ += elapsed / std::chrono::nanoseconds(1);
  if (!is_launch_) return;
  --LaunchTimes::under_way;
  LaunchTimes::latest_seconds = is_first_in_line_ ? std::chrono::duration<double>(elapsed).count() : 0;
}

}  // namespace jax_npu
