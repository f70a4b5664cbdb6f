#include "loss_scale.h"

#include <algorithm>
#include <cmath>

namespace jax_npu {
namespace {

// The gain is raised no further than the gradients need, since values inside the pass may be far larger than they.
constexpr float kLeastGradient = 0x1p-2f, kAim = 0x1p3f;
constexpr float kMostGradient = 0x1p15f, kMostRaisedGradient = 0x1p8f;  // The second is for gains above kFirstGain.
constexpr float kLeastGain = 0x1p-10f, kMostGain = 0x1p14f;             // The seeds themselves must stay in range.
constexpr float kStepDown = 0x1p-5f;
constexpr int kMostExponent = 100;  // The factor and its inverse must both fit a float.

float PowerOfTwoNear(float ratio) {
  return std::ldexp(1.0f, std::clamp(std::ilogb(ratio), -kMostExponent, kMostExponent));
}

}  // namespace

float LossScaleFor(float gain, float largest_seed) {
  return largest_seed > 0 && std::isfinite(largest_seed) ? PowerOfTwoNear(gain / largest_seed) : 1;
}

bool GainSearch::Improve(float largest_gradient) {
  const float before = gain;
  if (largest_gradient < kLeastGradient) {
    gain = std::min({gain * PowerOfTwoNear(kAim / largest_gradient), too_large * kStepDown, kMostGain});
  } else if (largest_gradient >= (gain > kFirstGain ? kMostRaisedGradient : kMostGradient)) {
    too_large = gain;
    gain = std::max(gain * kStepDown, kLeastGain);
  }
  return gain != before;
}

}  // namespace jax_npu
