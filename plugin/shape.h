#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "pjrt_c_api.h"

namespace jax_npu {

// A dense row-major array type. Elements narrower than a byte take a whole one, as in NumPy.
struct Shape {
  PJRT_Buffer_Type type;
  std::vector<int64_t> dims;

  size_t Elements() const;
  size_t ElementBytes() const;
  size_t Bytes() const { return Elements() * ElementBytes(); }
};

// Finds an element type by its NumPy name, which is how Python names it.
PJRT_Buffer_Type TypeNamed(std::string_view name);

}  // namespace jax_npu
