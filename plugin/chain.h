// Runs a region as a sequence of models, so that one compiled model can serve many layers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "array.h"
#include "openvino.h"

namespace jax_npu::openvino {

// Values are numbered: the region's inputs and weights, the constants, and then the outputs of each piece in turn.
// A piece reads a value in the memory where it lies, so nothing is copied between two pieces.
struct Chain {
  // The value is cut into `parts` equal runs of bytes, as a stacked cache is into its layers, and one is read.
  struct Read {
    size_t value, part, parts;
  };
  struct Piece {
    CompiledModel model;
    std::vector<Read> reads;  // One for each input of the model.
  };

  Request NewRequest(const std::vector<Port>& given) const;
  PJRT_Buffer_Type InputType(size_t index) const;

  std::vector<Piece> pieces;
  std::vector<int64_t> sizes;  // The number of elements in each of the region's inputs.
  std::vector<Port> constants;
  std::vector<size_t> outputs;  // The value that is each output of the region.
};

}  // namespace jax_npu::openvino
