#include "staging.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jax_npu {
namespace {

constexpr float kOverflowsHalf = 65520;

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Chooses by a mask, since a branch would keep the loops below from being vectorised.
uint32_t Choose(bool condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & (0u - condition)); }

// Each format converts its bits from and to those of a float32, and rounds to even.
struct Single {
  using Bits = uint32_t;
  static uint32_t Widen(Bits bits) { return bits; }
  static Bits Narrow(uint32_t bits) { return bits; }
};

struct Brain {
  using Bits = uint16_t;
  static uint32_t Widen(Bits bits) { return uint32_t{bits} << 16; }
  static Bits Narrow(uint32_t bits) { return static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16); }
};

struct Half {
  using Bits = uint16_t;
  static constexpr uint32_t kBias = (127 - 15) << 23;  // The difference between the two formats' exponents.

  static uint32_t Widen(Bits bits) {
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + Choose(magnitude >= 0x7c00, 2 * kBias, kBias);
    const auto subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return (bits & 0x8000u) << 16 | Choose(magnitude < 0x400, subnormal, normal);
  }

  // The result has no meaning for a value that overflows, which Stage reports.
  static Bits Narrow(uint32_t bits) {
    const int32_t magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - kBias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth as much as that of a subnormal float16, so this sum rounds it.
    const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
    return static_cast<Bits>((bits >> 16 & 0x8000) | Choose(magnitude < (113 << 23), subnormal, normal));
  }
};

// A conversion to this format writes nothing, and only finds the largest magnitude.
struct Nowhere : Single {};

template <typename From, typename To, bool kScales = false>
float Convert(size_t count, const void* from, void* to, float factor = 1) {
  const auto* __restrict source = static_cast<const typename From::Bits*>(from);
  auto* __restrict target = static_cast<typename To::Bits*>(to);
  // The lanes are independent, so that the maximum is not one long chain of dependent instructions.
  constexpr size_t kLanes = 32;
  int32_t lanes[kLanes] = {};
  const auto step = [&](size_t i, size_t lane) {
    const uint32_t bits = From::Widen(source[i]);
    if constexpr (!std::is_same_v<To, Nowhere>) {
      target[i] = To::Narrow(kScales ? BitCast<uint32_t>(BitCast<float>(bits) * factor) : bits);
    }
    // Without their sign, floats order like integers, with NaN on top.
    lanes[lane] = std::max<int32_t>(lanes[lane], bits & 0x7fffffff);
  };
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) step(i + lane, lane);
  }
  for (; i < count; ++i) step(i, 0);
  return BitCast<float>(*std::max_element(lanes, lanes + kLanes));
}

template <typename From, typename To>
float ConvertTimes(size_t count, const void* from, void* to, float factor) {
  return factor == 1 ? Convert<From, To>(count, from, to) : Convert<From, To, true>(count, from, to, factor);
}

template <typename From>
float ConvertFrom(size_t count, const void* from, PJRT_Buffer_Type to_type, void* to, float factor) {
  if (to_type == PJRT_Buffer_Type_F32) return ConvertTimes<From, Single>(count, from, to, factor);
  if (to_type == PJRT_Buffer_Type_BF16) return ConvertTimes<From, Brain>(count, from, to, factor);
  const float largest = ConvertTimes<From, Half>(count, from, to, factor);
  return largest * factor >= kOverflowsHalf ? INFINITY : largest;
}

template <typename Byte>
float LargestByte(size_t count, const void* values) {
  Byte least = 0, most = 0;
  for (size_t i = 0; i < count; ++i) {
    const Byte value = static_cast<const Byte*>(values)[i];
    least = std::min(least, value), most = std::max(most, value);
  }
  return static_cast<float>(std::max<int>(-least, most));
}

float LargestInteger(PJRT_Buffer_Type type, size_t count, const void* values) {
  if (type == PJRT_Buffer_Type_U8) return LargestByte<uint8_t>(count, values);
  return type == PJRT_Buffer_Type_S8 ? LargestByte<int8_t>(count, values) : 1;
}

template <typename Element>
float SmallestSampled(size_t count, const void* values, float largest) {
  constexpr size_t kSamples = 256;
  float smallest = largest;
  for (size_t i = 0; i < count; i += count / kSamples | 1) {
    smallest = std::min(smallest, std::abs(static_cast<float>(static_cast<const Element*>(values)[i])));
  }
  return smallest;
}

}  // namespace

bool IsReal(PJRT_Buffer_Type type) {
  return type == PJRT_Buffer_Type_F32 || type == PJRT_Buffer_Type_F16 || type == PJRT_Buffer_Type_BF16;
}

float Stage(size_t count, PJRT_Buffer_Type from_type, const void* from, PJRT_Buffer_Type to_type, void* to,
            float factor) {
  if (from_type == PJRT_Buffer_Type_F32) return ConvertFrom<Single>(count, from, to_type, to, factor);
  if (from_type == PJRT_Buffer_Type_BF16) return ConvertFrom<Brain>(count, from, to_type, to, factor);
  if (from_type == PJRT_Buffer_Type_F16) return ConvertFrom<Half>(count, from, to_type, to, factor);
  std::memcpy(to, from, count * Shape{from_type, {}}.ElementBytes());
  return LargestInteger(from_type, count, from);
}

// SSE2 has no maximum of integers. The loader picks the clone that the processor can run.
#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__)
[[gnu::target_clones("avx2", "default"), gnu::flatten]]
#endif
float LargestOf(const Shape& shape, const void* values) {
  if (shape.type == PJRT_Buffer_Type_F32) return Convert<Single, Nowhere>(shape.Elements(), values, nullptr);
  if (shape.type == PJRT_Buffer_Type_BF16) return Convert<Brain, Nowhere>(shape.Elements(), values, nullptr);
  if (shape.type == PJRT_Buffer_Type_F16) return Convert<Half, Nowhere>(shape.Elements(), values, nullptr);
  return LargestInteger(shape.type, shape.Elements(), values);
}

float LargerOf(float a, float b) { return std::isnan(b) || b > a ? b : a; }

float OffsetOf(const Shape& shape, const void* values, float largest) {
  constexpr float kNoOffset = 2;
  float smallest = largest;
  if (shape.type == PJRT_Buffer_Type_F32) smallest = SmallestSampled<float>(shape.Elements(), values, largest);
  if (shape.type == PJRT_Buffer_Type_U8) smallest = SmallestSampled<uint8_t>(shape.Elements(), values, largest);
  if (shape.type == PJRT_Buffer_Type_S8) smallest = SmallestSampled<int8_t>(shape.Elements(), values, largest);
  return smallest == largest ? kNoOffset : std::max(kNoOffset, largest / (largest - smallest));
}

float UnderflowsOf(const Shape& shape, const void* values, float unit) {
  constexpr float kFiveBitsLeft = 0x1p-19f, kByChance = 8, kNone = 0.25;
  const float least = kFiveBitsLeft * unit;
  uint32_t tiny = 0, negative = 0;
  for (size_t i = 0, count = shape.Elements(); i < count; ++i) {
    const float value = static_cast<const float*>(values)[i];
    tiny += std::abs(value) < least, negative |= value < 0;
  }
  return tiny + (negative ? kByChance : kNone);
}

}  // namespace jax_npu
