// Copies to and from the device's tensors, which convert the values and note their range as they go.
#pragma once

#include <cstddef>

#include "shape.h"

namespace jax_npu {

// Whether it is float32, float16 or bfloat16.
bool IsReal(PJRT_Buffer_Type type);

// Copies `count` elements, times `factor`. The two types are both real, or else of one width. Returns the largest
// magnitude before the factor: NaN if there is one, infinity if the target cannot hold it, and 1 for booleans and
// indices.
float Stage(size_t count, PJRT_Buffer_Type from_type, const void* from, PJRT_Buffer_Type to_type, void* to,
            float factor = 1);

// What Stage would return for these values.
float LargestOf(const Shape& shape, const void* values);

// The larger of two magnitudes, or NaN if either is.
float LargerOf(float a, float b);

// How many times larger the values of a tensor of float32 or bytes are than their spread. Half precision loses that
// factor of the differences between them. It is estimated from a few values, and is never under 2. `largest` is Stage's
// result.
float OffsetOf(const Shape& shape, const void* values, float largest);

// About how many values of a float32 result have lost most of their digits in half precision, where they were multiples
// of `unit`. It is never 0, and the few values that lie near 0 by chance, between values of both signs, hardly count.
float UnderflowsOf(const Shape& shape, const void* values, float unit);

}  // namespace jax_npu
