// Decides whether a region's launches are so much slower than the host that the region should leave the device.
#pragma once

#include <atomic>
#include <mutex>

namespace jax_npu {

class Pace {
 public:
  // Records a time of the region on the host. If `is_binding`, launches are compared with the shortest such time.
  void NoteHost(double seconds, bool is_binding);
  // Takes the seconds of a launch, or 0 if they are unknown. Returns true if enough launches in a row have been slow.
  bool KeepsCrawling(double seconds);
  // Takes the seconds of one more launch, made at once, which no wake from idle delays. Returns true if it is slow too.
  bool Confirm(double seconds);

  double host_seconds() const { return host_seconds_; }  // 0 until the host has been timed.

 private:
  bool IsSlow(double seconds) const;

  std::atomic<double> host_seconds_{0};
  std::atomic<bool> is_binding_{false};
  std::atomic<int> slow_launches_{0};  // In a row.
  std::mutex mutex_;
  double slow_seconds_ = 0;  // Of those launches together.
  double patience_ = 1;
};

}  // namespace jax_npu
