#include "chain.h"

#include <cstddef>
#include <vector>

namespace jax_npu::openvino {

Request Chain::NewRequest(const std::vector<Port>& given) const {
  const CompiledModel& first = pieces.at(0).model;
  Request request{first.functions, given, {}, {}};
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i].data) request.inputs[i] = first.NewMemory({InputType(i), {sizes.at(i)}});
  }
  std::vector<Port> values = request.inputs;
  values.insert(values.end(), constants.begin(), constants.end());
  for (const Piece& piece : pieces) {
    std::vector<Port> inputs;
    for (const Read& read : piece.reads) {
      const Port& whole = values.at(read.value);
      const size_t size = whole.size / read.parts;
      inputs.push_back({{whole.data, whole.data.get() + read.part * size}, size, whole.type});
    }
    const std::vector<Port>& made = request.pieces.emplace_back(piece.model.NewRequest(inputs)).outputs;
    values.insert(values.end(), made.begin(), made.end());
  }
  for (const size_t value : outputs) request.outputs.push_back(values.at(value));
  return request;
}

PJRT_Buffer_Type Chain::InputType(size_t index) const {
  for (const Piece& piece : pieces) {
    for (size_t i = 0; i < piece.reads.size(); ++i) {
      if (piece.reads[i].value == index) return piece.model.InputType(i);
    }
  }
  throw WrongPorts();
}

}  // namespace jax_npu::openvino
