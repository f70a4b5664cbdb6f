// Decides when a region is busy enough for an *upgrade*: a further, faster model that is compiled in the background.
// An upgrade is named by the most rows of the region's KV caches that a launch may use. The one for 256 reads only the
// first 256 rows. The one that joins a chain's pieces into one model has more rows than any cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "call.h"

namespace jax_npu {

// The rows of the model that a region starts with. A launch takes the model with the fewest rows that suffice, so it
// prefers any upgrade to this one.
constexpr size_t kFirstModel = SIZE_MAX;

// An operand that attention adds to its scores, as float[queries][keys]. The first `old_rows` keys are the cache's rows
// from earlier calls, and the others are this call's. A value of `hidden` or less gives its key no weight.
struct Mask {
  size_t operand, queries, keys, old_rows;
  float hidden;
};

class Upgrades {
 public:
  // `waits` maps each upgrade's rows to the number of launches after which it may be due. A launch counts only if
  // some upgrade could serve it.
  void Offer(std::vector<Mask> masks, std::map<size_t, uint64_t> waits);
  // One more than the last old row that any mask leaves open, or 0 if there is none.
  size_t RowsInUse(const Buffers& buffers) const;
  // Counts a launch, and returns the rows of the upgrades to ask for now. Each is returned only once.
  std::vector<size_t> Due(size_t rows_in_use);

 private:
  std::vector<Mask> masks_;
  std::mutex mutex_;
  std::map<size_t, uint64_t> waits_;
  uint64_t launches_ = 0;
};

}  // namespace jax_npu
