#include "staging.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace jax_npu {
namespace {

// Floats are handled as bits. Without the sign they order like integers, with NaN on top, and the loop vectorises.
template <typename From, typename To, typename Convert>
int32_t CopyAndFindLargest(const void* from, void* to, size_t count, Convert convert) {
  constexpr From kMagnitude = static_cast<From>(~From{0}) >> 1;
  const From* __restrict source = static_cast<const From*>(from);
  To* __restrict target = static_cast<To*>(to);
  // The maximum is kept in independent lanes, so that it is not one long chain of dependent instructions.
  constexpr size_t kLanes = 32;
  int32_t lanes[kLanes] = {};
  const auto step = [&](size_t i, size_t lane) {
    target[i] = convert(source[i]);
    lanes[lane] = std::max<int32_t>(lanes[lane], source[i] & kMagnitude);
  };
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) step(i + lane, lane);
  }
  for (; i < count; ++i) step(i, 0);
  return *std::max_element(lanes, lanes + kLanes);
}

float FromSingleBits(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

float FromHalfBits(int32_t bits) {
  const int exponent = bits >> 10, fraction = bits & 0x3ff;
  if (exponent == 31) return fraction ? NAN : INFINITY;
  return exponent ? std::ldexp(fraction + 1024.0f, exponent - 25) : std::ldexp(static_cast<float>(fraction), -24);
}

float CopyUnchanged(const Shape& shape, const void* from, void* to) {
  const auto same = [](auto bits) { return bits; };
  switch (shape.type) {
    case PJRT_Buffer_Type_F32:
      return FromSingleBits(CopyAndFindLargest<uint32_t, uint32_t>(from, to, shape.Elements(), same));
    case PJRT_Buffer_Type_F16:
      return FromHalfBits(CopyAndFindLargest<uint16_t, uint16_t>(from, to, shape.Elements(), same));
    default:
      std::memcpy(to, from, shape.Bytes());
      return 1;
  }
}

}  // namespace

float StageIn(const Shape& shape, const void* from, void* device) {
  if (shape.type != PJRT_Buffer_Type_BF16) return CopyUnchanged(shape, from, device);
  const auto widen = [](uint16_t bits) { return uint32_t{bits} << 16; };
  return FromSingleBits(CopyAndFindLargest<uint16_t, uint32_t>(from, device, shape.Elements(), widen) << 16);
}

float StageOut(const Shape& shape, const void* device, void* to) {
  if (shape.type != PJRT_Buffer_Type_BF16) return CopyUnchanged(shape, device, to);
  const auto round_to_even = [](uint32_t bits) {
    return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  };
  return FromSingleBits(CopyAndFindLargest<uint32_t, uint16_t>(device, to, shape.Elements(), round_to_even));
}

float OffsetOf(const Shape& shape, const void* values, float largest) {
  constexpr size_t kSamples = 256;
  constexpr float kNoOffset = 2;
  if (shape.type != PJRT_Buffer_Type_F32) return kNoOffset;
  float smallest = largest;
  for (size_t i = 0, count = shape.Elements(); i < count; i += count / kSamples | 1) {
    smallest = std::min(smallest, std::abs(static_cast<const float*>(values)[i]));
  }
  return smallest == largest ? kNoOffset : std::max(kNoOffset, largest / (largest - smallest));
}

}  // namespace jax_npu
