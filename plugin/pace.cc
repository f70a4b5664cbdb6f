#include "pace.h"

#include <mutex>

namespace jax_npu {
namespace {

constexpr double kMostSlowdown = 4;        // Up to here the NPU is still worth the energy that it saves.
constexpr double kLeastSlowLaunch = 1e-3;  // A shorter launch is mostly the driver's time, and the scheduler's noise.
// Slow launches in a row must reach both of these, so that a first launch or a busy moment moves nothing.
constexpr int kLaunchesInARow = 5;
constexpr double kSecondsInARow = 0.1;
// Calls that come rarely each wake the NPU. Each false alarm costs a launch, so the next needs this many times as many.
constexpr double kBackOff = 8;

}  // namespace

void Pace::NoteHost(double seconds, bool is_binding) {
  std::lock_guard lock(mutex_);
  if (host_seconds_ == 0 || seconds < host_seconds_) host_seconds_ = seconds;
  is_binding_ = is_binding;
}

bool Pace::IsSlow(double seconds) const {
  return is_binding_ && seconds > kLeastSlowLaunch && seconds > kMostSlowdown * host_seconds_;
}

bool Pace::KeepsCrawling(double seconds) {
  if (!IsSlow(seconds)) {
    if (seconds > 0) slow_launches_ = 0;
    return false;
  }
  std::lock_guard lock(mutex_);
  const int launches = ++slow_launches_;
  slow_seconds_ = (launches > 1 ? slow_seconds_ : 0) + seconds;
  return launches >= patience_ * kLaunchesInARow && slow_seconds_ >= patience_ * kSecondsInARow;
}

bool Pace::Confirm(double seconds) {
  std::lock_guard lock(mutex_);
  slow_launches_ = 0;
  if (IsSlow(seconds)) return true;
  if (seconds > 0) patience_ *= kBackOff;
  return false;
}

}  // namespace jax_npu
