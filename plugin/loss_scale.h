// Chooses the power of two by which a region's backward pass is multiplied, so that it stays in half precision's range.
//
// The pass is linear in its seeds, such as 1 / batch. They cross times a factor, and the gradients are divided by it.
// The factor brings the largest seed to about `gain`, and the gain follows the gradients from call to call.
#pragma once

#include <optional>

namespace jax_npu {

inline constexpr float kFirstGain = 0x1p6f;

float LossScaleFor(float gain, float largest_seed);

// The gain for another launch, if the largest gradient was too large or too small on the device and another would help.
std::optional<float> BetterGain(float gain, float largest_gradient);

}  // namespace jax_npu
