#include "shape.h"

#include <cstddef>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>

#include "error.h"

namespace jax_npu {
namespace {

struct TypeInfo {
  PJRT_Buffer_Type type;
  std::string_view name;
  size_t bytes;
};

// These types are newer than the header that we build with. Their values are known, since PJRT only appends types.
constexpr auto kS1 = static_cast<PJRT_Buffer_Type>(PJRT_Buffer_Type_F4E2M1FN + 1);
constexpr auto kU1 = static_cast<PJRT_Buffer_Type>(PJRT_Buffer_Type_F4E2M1FN + 2);

constexpr TypeInfo kTypes[] = {
    {PJRT_Buffer_Type_F32, "float32", 4},
    {PJRT_Buffer_Type_F16, "float16", 2},
    {PJRT_Buffer_Type_BF16, "bfloat16", 2},
    {PJRT_Buffer_Type_F64, "float64", 8},
    {PJRT_Buffer_Type_PRED, "bool", 1},
    {kS1, "int1", 1},
    {PJRT_Buffer_Type_S2, "int2", 1},
    {PJRT_Buffer_Type_S4, "int4", 1},
    {PJRT_Buffer_Type_S8, "int8", 1},
    {PJRT_Buffer_Type_S16, "int16", 2},
    {PJRT_Buffer_Type_S32, "int32", 4},
    {PJRT_Buffer_Type_S64, "int64", 8},
    {kU1, "uint1", 1},
    {PJRT_Buffer_Type_U2, "uint2", 1},
    {PJRT_Buffer_Type_U4, "uint4", 1},
    {PJRT_Buffer_Type_U8, "uint8", 1},
    {PJRT_Buffer_Type_U16, "uint16", 2},
    {PJRT_Buffer_Type_U32, "uint32", 4},
    {PJRT_Buffer_Type_U64, "uint64", 8},
    {PJRT_Buffer_Type_C64, "complex64", 8},
    {PJRT_Buffer_Type_C128, "complex128", 16},
    {PJRT_Buffer_Type_F8E5M2, "float8_e5m2", 1},
    {PJRT_Buffer_Type_F8E4M3FN, "float8_e4m3fn", 1},
    {PJRT_Buffer_Type_F8E4M3B11FNUZ, "float8_e4m3b11fnuz", 1},
    {PJRT_Buffer_Type_F8E5M2FNUZ, "float8_e5m2fnuz", 1},
    {PJRT_Buffer_Type_F8E4M3FNUZ, "float8_e4m3fnuz", 1},
    {PJRT_Buffer_Type_F8E4M3, "float8_e4m3", 1},
    {PJRT_Buffer_Type_F8E3M4, "float8_e3m4", 1},
    {PJRT_Buffer_Type_F8E8M0FNU, "float8_e8m0fnu", 1},
    {PJRT_Buffer_Type_F4E2M1FN, "float4_e2m1fn", 1},
    {PJRT_Buffer_Type_TOKEN, "token", 0},
};

const TypeInfo& InfoOf(PJRT_Buffer_Type type) {
  for (const TypeInfo& info : kTypes) {
    if (info.type == type) return info;
  }
  throw Error(PJRT_Error_Code_UNIMPLEMENTED, "jax-npu does not know PJRT element type " + std::to_string(type));
}

}  // namespace

size_t Shape::Elements() const { return std::accumulate(dims.begin(), dims.end(), size_t{1}, std::multiplies<>()); }

size_t Shape::ElementBytes() const { return InfoOf(type).bytes; }

PJRT_Buffer_Type TypeNamed(std::string_view name) {
  for (const TypeInfo& info : kTypes) {
    if (info.name == name) return info.type;
  }
  throw Error(PJRT_Error_Code_UNIMPLEMENTED, "jax-npu does not know the element type " + std::string(name));
}

}  // namespace jax_npu
