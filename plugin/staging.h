// Copies values to and from the device's tensors, and notes their range on the way.
#pragma once

#include <cstddef>

#include "shape.h"

namespace jax_npu {

// Both return the largest magnitude: NaN if there is one, and 1 for types that are not floating-point.
// The device has no bfloat16, so on its side that is float32.
float StageIn(const Shape& shape, const void* from, void* device);
float StageOut(const Shape& shape, const void* device, void* to);

// How many times larger a float32 tensor's values are than their spread. Half precision loses that factor of the
// differences between them. It is estimated from a few values, and is never under 2. `largest` is StageIn's result.
float OffsetOf(const Shape& shape, const void* values, float largest);

}  // namespace jax_npu
