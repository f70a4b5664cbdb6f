#include "counters.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace jax_npu {
namespace {

struct Ledger {
  std::mutex mutex;
  std::map<std::string, Times> times;
};
Ledger& ledger = *new Ledger();  // Never destroyed, since calls may outlive static destructors.

}  // namespace

std::shared_ptr<std::byte> Counted(std::shared_ptr<std::byte> memory, size_t size) {
  counters.device_bytes += size;
  std::byte* const data = memory.get();
  return {data, [memory = std::move(memory), size](std::byte*) { counters.device_bytes -= size; }};
}

Times& TimesOf(const std::string& name) {
  std::lock_guard lock(ledger.mutex);
  return ledger.times[name];
}

std::map<std::string, std::vector<uint64_t>> AllTimes() {
  std::map<std::string, std::vector<uint64_t>> all;
  std::lock_guard lock(ledger.mutex);
  for (const auto& [name, each] : ledger.times) {
    all[name] = {each.calls,  each.launches, each.total,        each.device.nanoseconds, each.copies,
                 each.checks, each.compiles, each.host_instead, each.calls_meanwhile};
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
