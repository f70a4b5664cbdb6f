// Finds how many rows of its KV caches a launch needs, and decides when a model for so few rows is worth compiling.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "call.h"

namespace jax_npu {

constexpr size_t kAllRows = SIZE_MAX;

// An operand that attention adds to its scores: `queries` runs of `keys` floats. Each run starts with the `old_rows` of
// a cache, and a value of `hidden` or less gives its row no weight.
struct Mask {
  size_t operand, queries, keys, old_rows;
  float hidden;
};

class Lengths {
 public:
  // `waits` has each length that can get a model, with the number of launches that must have wanted any before it does.
  void Offer(std::vector<Mask> masks, std::map<size_t, uint64_t> waits);
  // All masks hide the old rows from this one on.
  size_t RowsInUse(const Buffers& buffers) const;
  // Counts a launch, and returns the lengths whose models are due now. Each is returned only once.
  std::vector<size_t> Due(size_t rows_in_use);

 private:
  std::vector<Mask> masks_;
  std::mutex mutex_;
  std::map<size_t, uint64_t> waits_;
  uint64_t launches_ = 0;
};

}  // namespace jax_npu
