// Runs a region as a sequence of models, so that one compiled model can serve many layers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "array.h"
#include "openvino.h"

namespace jax_npu::openvino {

// A *piece* is one launch of a model, such as that for a layer. A *value* is an index into this list: the region's
// inputs and weights, then `constants`, then the outputs of each piece in turn.
// A piece reads a value in the memory where it lies, so nothing is copied between two pieces.
struct Chain {
  // Reads one of a value's equal parts. Layer 3 of a cache that stacks 30 layers is {value, 3, 30}.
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
  std::vector<int64_t> sizes;   // The number of elements in each of the region's inputs.
  std::vector<Port> constants;  // Those that differ between two launches of one model, such as a layer's bias.
  std::vector<size_t> outputs;  // The value that is each output of the region.
};

}  // namespace jax_npu::openvino
