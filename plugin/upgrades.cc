#include "upgrades.h"

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace jax_npu {
namespace {

constexpr size_t kBlock = 32;  // A loop of a fixed length and without a branch becomes vector code.
constexpr uint64_t kNever = UINT64_MAX;

bool IsBlockHidden(const float* values, float hidden) {
  unsigned count = 0;
  for (size_t i = 0; i < kBlock; ++i) count += values[i] <= hidden;
  return count == kBlock;
}

}  // namespace

void Upgrades::Offer(std::vector<Mask> masks, std::map<size_t, uint64_t> waits) {
  masks_ = std::move(masks), waits_ = std::move(waits);
}

size_t Upgrades::RowsInUse(const Buffers& buffers) const {
  size_t used = 0;
  for (const Mask& mask : masks_) {
    for (size_t query = 0; query < mask.queries && used < mask.old_rows; ++query) {
      const float* values = static_cast<const float*>(buffers.operands[mask.operand]) + query * mask.keys;
      size_t end = mask.old_rows;
      while (end >= used + kBlock && IsBlockHidden(values + end - kBlock, mask.hidden)) end -= kBlock;
      while (end > used && values[end - 1] <= mask.hidden) --end;
      used = end;
    }
  }
  return used;
}

std::vector<size_t> Upgrades::Due(size_t rows_in_use) {
  std::vector<size_t> due;
  if (waits_.empty()) return due;  // No key is added after Offer, so this needs no lock.
  std::lock_guard lock(mutex_);
  launches_ += waits_.lower_bound(rows_in_use) != waits_.end();
  // A compile takes as long as many tokens, so the next upgrade is due once half of this one's rows are in use.
  for (const size_t rows : {rows_in_use, 2 * rows_in_use}) {
    const auto upgrade = waits_.lower_bound(rows);
    if (upgrade == waits_.end() || launches_ < upgrade->second) continue;
    upgrade->second = kNever;
    due.push_back(upgrade->first);
  }
  return due;
}

}  // namespace jax_npu
