// Lays out a weight for its device copy, without Python.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "shape.h"

namespace jax_npu {

// A strided view of an array, times a scale. The offset and the strides count elements.
struct Layout {
  struct Axis {
    size_t length, stride;
  };

  // Reads a name such as "view 0.5 0 96 1 64 96": the scale, the offset, and each axis. A copy with any other name,
  // such as a compressed one, has no Layout. jax_npu/compiler/ir/copies.py writes the names.
  static std::optional<Layout> Named(const std::string& name);

  // Writes the view's elements densely. Returns their largest magnitude, as Stage does, but after the scale.
  float Write(PJRT_Buffer_Type from_type, const std::byte* from, PJRT_Buffer_Type to_type, std::byte* to) const;

  float scale;
  size_t offset;
  std::vector<Axis> axes;
};

}  // namespace jax_npu
