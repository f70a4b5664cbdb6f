#include "lender.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace jax_npu {
namespace {

// A port's first arrays get copies of their own, so a checkpoint that is swapped for another frees its memory.
// jax_npu/runtime/arrays/copying.py needs to see three of them to warn of weights that are sent again in every call.
constexpr uint64_t kChangesBeforeLending = 4;
constexpr uint64_t kCallsToSettle = 16;  // After this many calls without a new array, a port keeps no copies.

// Arrays that take turns, such as the layers that one function is applied to, should each keep a copy. So one that is
// among a port's latest borrowers gets its own. Copying a small array again is cheaper than a new request, so only as
// many small ones are remembered as a launcher keeps requests.
constexpr size_t kLargeBytes = 1 << 20, kLargeBorrowers = 128, kSmallBorrowers = 12;

}  // namespace

bool Lender::Port::HasLentTo(uint64_t array) const {
  return std::find(borrowers.begin(), borrowers.end(), array) != borrowers.end();
}

std::shared_ptr<DeviceCopy> Lender::Port::LendTo(uint64_t array,
                                                 const std::function<std::shared_ptr<DeviceCopy>()>& make) {
  const auto is_back = [](const Loan& loan) { return TakeBackCopy(loan.array, loan.copy); };
  const auto found = std::find_if(loans.begin(), loans.end(), is_back);
  Loan& loan = found != loans.end() ? *found : loans.emplace_back(Loan{make(), 0});
  borrowers.push_back(loan.array = array);
  if (borrowers.size() > (loan.copy->memory.size < kLargeBytes ? kSmallBorrowers : kLargeBorrowers))
    borrowers.pop_front();
  return loan.copy;
}

Lender::Copies Lender::Lend(uint64_t call, const std::vector<uint64_t>& lacking, const Make& make) {
  Copies lent(ports_.size());
  std::vector<Port> settled;  // Destroyed after the lock is released.
  std::lock_guard lock(mutex_);
  calls_ += std::exchange(last_call_, call) != call;
  for (size_t i = 0; i < ports_.size(); ++i) {
    Port& port = ports_[i];
    if (port.changes > 0 && calls_ - port.last_change > kCallsToSettle) settled.push_back(std::exchange(port, {}));
    if (!lacking[i]) continue;
    port.last_change = calls_;
    if (++port.changes > kChangesBeforeLending && !port.HasLentTo(lacking[i]))
      lent[i] = port.LendTo(lacking[i], [&] { return make(i); });
  }
  return lent;
}

void Lender::GiveUp() {
  std::vector<Port> previous(ports_.size());  // Destroyed after the lock is released.
  std::lock_guard lock(mutex_);
  std::swap_ranges(ports_.begin(), ports_.end(), previous.begin());
}

}  // namespace jax_npu
