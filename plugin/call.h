// One call of a function, as its regions see it.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "array.h"
#include "counters.h"
#include "device_copy.h"

namespace jax_npu {

class Region;

struct Call {
  // A value, such as a cache, of which the function or a loop in it replaces only some rows.
  struct State {
    std::shared_ptr<DeviceCopy> copy;   // The call has taken it from its array, so that it alone may patch it.
    uint64_t trip = 0;                  // The trip of the loop whose value the copy has.
    const void* last_reader = nullptr;  // The launcher that last updated the copy.
    int result = -1;                    // The function's result that gets the copy in the end, if any.
  };

  void CountTrip(const void* reader) {
    std::lock_guard lock(mutex);
    ++trips[reader];
  }

  void CountFailure(const void* region) {
    std::lock_guard lock(mutex);
    ++failures[region];
    has_failures = true;
  }

  // The comparisons that a region has failed in this call.
  int FailuresOf(const void* region) {
    if (!has_failures) return 0;
    std::lock_guard lock(mutex);
    return failures[region];
  }

  const Arrays arguments;
  const std::vector<std::shared_ptr<Region>> regions;
  Times& times;
  const uint64_t serial = NewSerial();

  std::mutex mutex{};  // It guards the maps, since XLA may run regions at the same time.
  std::map<int, State> states{};
  std::map<const void*, uint64_t> trips{};  // How often each region has run.
  std::map<const void*, int> failures{};
  std::atomic<bool> has_failures{false};  // It spares a healthy call the lock.
};

// The buffers of one run of a region.
struct Buffers {
  std::vector<void*> operands, results;
};

}  // namespace jax_npu
