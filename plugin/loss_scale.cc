#include "loss_scale.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace jax_npu {
namespace {

// The largest gradient aims at the middle of this window. Values inside the pass may be larger or far smaller.
constexpr float kLeastGradient = 0x1p3f, kAim = 0x1p9f, kMostGradient = 0x1p15f;
constexpr float kLeastGain = 0x1p-10f, kMostGain = 0x1p14f;  // The seeds themselves must stay in range.
constexpr float kStepAfterAnOverflow = 0x1p-8f;
constexpr int kMostExponent = 100;  // The factor and its inverse must both fit a float.

float PowerOfTwoNear(float ratio) {
  return std::ldexp(1.0f, std::clamp(std::ilogb(ratio), -kMostExponent, kMostExponent));
}

}  // namespace

float LossScaleFor(float gain, float largest_seed) {
  return largest_seed > 0 && std::isfinite(largest_seed) ? PowerOfTwoNear(gain / largest_seed) : 1;
}

std::optional<float> BetterGain(float gain, float largest_gradient) {
  if (kLeastGradient <= largest_gradient && largest_gradient < kMostGradient) return std::nullopt;
  const float step = largest_gradient < kLeastGradient ? PowerOfTwoNear(kAim / largest_gradient) : kStepAfterAnOverflow;
  const float better = std::clamp(gain * step, kLeastGain, kMostGain);
  return better == gain ? std::nullopt : std::optional(better);
}

}  // namespace jax_npu
