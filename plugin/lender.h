// Reuses device copies for the weights of a region that change from call to call, such as a training step's parameters.
//
// A new device copy costs an allocation in the driver, and an infer request that reads it. So a port that keeps getting
// new arrays has copies of its own, and lends one to each. A lent copy is the array's like any other, and other
// functions share it. It is taken back only while no launch reads it. If that array is used again, it gets a new copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "device_copy.h"

namespace jax_npu {

class Lender {
 public:
  using Copies = std::vector<std::shared_ptr<DeviceCopy>>;
  using Make = std::function<std::shared_ptr<DeviceCopy>(size_t port)>;

  explicit Lender(size_t ports) : ports_(ports) {}

  // `lacking` has, for each port, the serial number of its array if that has no copy, and else 0. Returns a copy that
  // the caller must fill and give to that array, or null where the array is to get one of its own.
  // It serves all ports at once, so that threads keep getting the same sets of copies, for which there are requests.
  Copies Lend(uint64_t call, const std::vector<uint64_t>& lacking, const Make& make);
  // Leaves each copy to the array that has it.
  void GiveUp();

 private:
  struct Loan {
    std::shared_ptr<DeviceCopy> copy;
    uint64_t array;
  };

  struct Port {
    bool HasLentTo(uint64_t array) const;
    std::shared_ptr<DeviceCopy> LendTo(uint64_t array, const std::function<std::shared_ptr<DeviceCopy>()>& make);

    uint64_t changes = 0, last_change = 0;  // The new arrays since it last settled, and `calls_` at the latest.
    std::vector<Loan> loans;                // As many as launches have needed at one time.
    std::deque<uint64_t> borrowers;         // The latest is at the end.
  };

  std::mutex mutex_;
  uint64_t calls_ = 0, last_call_ = 0;  // Their number, and the serial number of the latest.
  std::vector<Port> ports_;
};

}  // namespace jax_npu
