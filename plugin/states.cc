// The part of a launch that keeps the device copies of caches up to date.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "call.h"
#include "device_copy.h"
#include "launcher.h"
#include "openvino.h"

namespace jax_npu {

// Brings the device copy of each state up to date, and notes the rows that this trip is about to replace.
void Launcher::AddStates(const openvino::CompiledModel& model, Call& call, const Buffers& buffers,
                         Copies& copies) const {
  std::lock_guard lock(call.mutex);
  const uint64_t trip = call.trips[this];
  for (size_t i = 0; i < ports.inputs.size(); ++i) {
    const Input& input = ports.inputs[i];
    if (input.state < 0) continue;
    Call::State& state = call.states[input.state];
    if (state.trip != trip) {
      const CopyKey key{"", input.order, PortType(input.shape), model.Driver()};
      if (trip == 1 && input.argument >= 0) state.copy = TakeCopy(call.arguments[input.argument]->serial, key);
      const bool restarts = input.restart >= 0 && *static_cast<const int32_t*>(buffers.operands[input.restart]);
      if (state.copy && state.trip + 1 == trip && restarts) {
        state.copy->Fill(input.shape, buffers.operands[i]);
      } else if (state.copy && state.trip + 1 == trip) {
        state.copy->Patch(input.shape, buffers.operands[i]);
        // An unsafe value may have been overwritten since it was seen.
        if (!IsSafe(state.copy->largest)) state.copy->Fill(input.shape, buffers.operands[i]);
      } else {
        state.copy = std::make_shared<DeviceCopy>(model, key, input.shape);
        state.copy->Fill(input.shape, buffers.operands[i]);
      }
      for (const auto& [axis, rows, count] : input.writes) {
        const auto* positions = static_cast<const int32_t*>(buffers.operands[rows]);
        for (size_t k = 0; k < count; ++k) state.copy->stale_rows.emplace(axis, positions[k]);
      }
      state.trip = trip, state.result = input.result, state.last_reader = this;
    }
    copies[i] = state.copy;
  }
}

}  // namespace jax_npu
