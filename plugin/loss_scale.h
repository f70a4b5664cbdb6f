// Chooses the power of two by which a region's backward pass is multiplied, so that it stays in half precision's range.
//
// The pass is linear in its seeds, such as 1 / batch. They cross times a factor, and the gradients are divided by it.
// The factor brings the largest seed to about `gain`, and the gain follows the gradients from call to call.
#pragma once

#include <cmath>

namespace jax_npu {

inline constexpr float kFirstGain = 0x1p6f;

float LossScaleFor(float gain, float largest_seed);

// The search of one call.
struct GainSearch {
  // Takes the largest gradient that the device gave at `gain`. Returns true if another gain is worth another launch.
  bool Improve(float largest_gradient);

  float gain;
  float too_large = INFINITY;  // The least gain that has been too large.
};

}  // namespace jax_npu
