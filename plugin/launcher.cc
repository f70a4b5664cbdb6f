#include "launcher.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "staging.h"
#include "upgrades.h"

namespace jax_npu {
namespace {

constexpr size_t kMostIdleRequests = 16;        // Each set of weights and each cache that take turns need their own.
constexpr size_t kLeastBytesInPlace = 1 << 16;  // A smaller value is copied sooner than a port is moved to it.

std::atomic<int> launches_until_error{0};

// Copies go by the region's shapes, so a port that a driver has changed would let them overrun the heap.
void RequirePorts(const std::vector<openvino::Port>& ports, const std::vector<Shape>& shapes) {
  const auto fits = [](const auto& port, const Shape& shape) {
    return port.type == shape.type && port.size == shape.Bytes();
  };
  if (!std::equal(ports.begin(), ports.end(), shapes.begin(), shapes.end(), fits)) throw openvino::WrongPorts();
}

CopyKey KeyOf(const Weight& weight, const openvino::CompiledModel& model, const Arrays& arguments) {
  CopyKey key{weight.layout, {}, weight.port, model.Driver()};
  for (size_t other = 1; other < weight.arguments.size(); ++other)
    key.layout += " with " + std::to_string(arguments.at(weight.arguments[other])->serial);
  return key;
}

}  // namespace

void InjectDeviceError(int launches) { launches_until_error = launches; }

Launcher::Launcher(openvino::CompiledModel model, Ports ports, Arrange arrange)
    : ports(std::move(ports)),
      arrange_(std::move(arrange)),
      has_driver_(model.has_driver),
      lender_(this->ports.weights.size()) {
  for (const Weight& weight : this->ports.weights) layouts_.push_back(Layout::Named(weight.layout));
  std::vector<size_t> all(this->ports.inputs.size() + this->ports.weights.size());
  std::iota(all.begin(), all.end(), 0);
  models_[kFirstModel] = std::make_shared<Model>(Model{std::move(model), kFirstModel, std::move(all)});
}

void Launcher::Add(Model model) {
  const auto added = std::make_shared<Model>(std::move(model));
  std::lock_guard lock(mutex_);
  if (!models_.empty()) models_.emplace(added->rows, added);
}

void Launcher::Drop(size_t rows) {
  const auto runs_it = [&](const Slot& slot) { return slot.model->rows == rows; };
  std::lock_guard lock(mutex_);
  idle_.erase(std::remove_if(idle_.begin(), idle_.end(), runs_it), idle_.end());
  models_.erase(rows);
}

std::shared_ptr<const Launcher::Model> Launcher::ModelFor(size_t rows) {
  std::lock_guard lock(mutex_);
  if (models_.empty()) throw openvino::DeviceError("it was lost");
  return models_.lower_bound(rows)->second;
}

bool Launcher::IsSafe(float magnitude) const {
  return magnitude == 0 || (ports.floor <= magnitude && magnitude < ports.limit);
}

PJRT_Buffer_Type Launcher::PortType(const Shape& shape) const {
  if (shape.type == PJRT_Buffer_Type_PRED) return PJRT_Buffer_Type_U8;
  return IsReal(shape.type) ? ports.real : shape.type;
}

// The emulator reads and writes any memory, so a value that has its port's type needs no copy there.
bool Launcher::IsInPlace(const Shape& shape) const {
  return !has_driver_ && !ports.is_chain && shape.type == ports.real && shape.Bytes() >= kLeastBytesInPlace;
}

bool Launcher::IsWrittenInPlace(size_t result) const {
  return IsInPlace(ports.results[result]) && !ports.gradients[result] && ports.units[result] == 1;
}

Launcher::Outcome Launcher::Launch(const std::shared_ptr<const Model>& model, Call& call, const Buffers& buffers,
                                   float loss_scale, std::vector<float>& magnitudes) {
  Copies copies(ports.inputs.size() + ports.weights.size());  // They outlast the lock, which their destructors take.
  std::optional<Stopwatch> stopwatch(std::in_place, call.times.copies);
  AddStates(model->compiled, call, buffers, copies);
  AddWeights(model->compiled, call, copies);
  Slot slot = SlotFor(model, copies);  // If its request fails, it is not used again.
  Outcome outcome = Outcome::kUnsafeInput;
  if (StageIn(slot, copies, call, buffers, loss_scale, magnitudes)) {
    const size_t launches = std::max<size_t>(slot.request.pieces.size(), 1);
    counters.region_calls += launches, call.times.launches += launches;
    if (launches_until_error > 0 && --launches_until_error == 0) throw openvino::DeviceError("injected device error");
    for (size_t i = 0; i < ports.results.size(); ++i) {
      if (IsWrittenInPlace(i)) slot.request.WriteTo(i, buffers.results[i]);
    }
    stopwatch.emplace(call.times.device);
    slot.request.Infer();
    stopwatch.emplace(call.times.copies);
    outcome = StageOut(slot.request, buffers, loss_scale, magnitudes) ? Outcome::kDone : Outcome::kUnsafeResult;
  }

  std::unique_lock lock(mutex_);
  if (idle_.size() == kMostIdleRequests) idle_.erase(idle_.begin());
  const bool is_loaded = !models_.empty();
  if (is_loaded) idle_.push_back(std::move(slot));
  lock.unlock();
  if (!is_loaded) {  // This launch may have made a copy since the device was lost.
    lender_.GiveUp();
    DropCopiesIn(model->compiled.core.get());
  }
  return outcome;
}

std::vector<std::shared_ptr<DeviceCopy>> Launcher::CopiesOfWeights(const Arrays& arguments) {
  std::unique_lock lock(mutex_);
  const auto model = models_.empty() ? nullptr : models_.begin()->second;
  lock.unlock();
  Copies copies;
  for (const Weight& weight : ports.weights) {
    const uint64_t array = arguments.at(weight.arguments[0])->serial;
    copies.push_back(model ? FindCopy(array, KeyOf(weight, model->compiled, arguments)) : nullptr);
  }
  return copies;
}

void Launcher::AddWeights(const openvino::CompiledModel& model, const Call& call, Copies& copies) {
  const auto key_of = [&](size_t i) { return KeyOf(ports.weights[i], model, call.arguments); };
  const auto allocate = [&](size_t i) {
    return std::make_shared<DeviceCopy>(model, key_of(i), ports.weights[i].shape);
  };
  std::shared_ptr<DeviceCopy>* const found = copies.data() + ports.inputs.size();
  std::vector<uint64_t> lacking;
  for (size_t i = 0; i < ports.weights.size(); ++i) {
    const std::vector<size_t>& arguments = ports.weights[i].arguments;
    const uint64_t array = call.arguments[arguments[0]]->serial;
    found[i] = FindCopy(array, key_of(i));
    // A copy whose key names further arrays can serve no others, so it is never lent.
    lacking.push_back(found[i] || arguments.size() > 1 ? 0 : array);
  }

  Copies lent = lender_.Lend(call.serial, lacking, allocate);
  for (size_t i = 0; i < ports.weights.size(); ++i) {
    if (found[i]) continue;
    const Weight& weight = ports.weights[i];
    Arrays arrays;
    for (const size_t argument : weight.arguments) arrays.push_back(call.arguments[argument]);
    Array& array = *arrays[0];
    // An earlier port with the same array, or another thread, may have made the copy by now.
    if ((found[i] = FindCopy(array.serial, key_of(i)))) continue;
    std::shared_ptr<DeviceCopy> copy = std::move(lent[i]);
    if (copy && layouts_[i]) {
      copy->Fill(*layouts_[i], array);
    } else if (const Bytes values = arrange_(i, arrays);
               !copy && !has_driver_ && weight.port == weight.shape.type && values == array.Data()) {
      // The emulator reads any memory, so an array that is laid out right already can serve as its own copy.
      copy = std::make_shared<DeviceCopy>(key_of(i), weight.shape, array.Data());
    } else {
      if (!copy) copy = allocate(i);
      copy->Fill(weight.shape, values.get());
    }
    found[i] = GiveCopy(array.serial, std::move(copy));
    for (size_t other = 1; other < arrays.size(); ++other) arrays[other]->AddDependent(array.serial, found[i]);
    for (const auto& source : arrays) source->ReleasePages();
  }
}

Launcher::Slot Launcher::SlotFor(const std::shared_ptr<const Model>& model, const Copies& copies) {
  std::vector<uint64_t> serials;
  for (const auto& copy : copies) serials.push_back(copy ? copy->serial : 0);
  {
    std::lock_guard lock(mutex_);
    const auto suits = [&](const Slot& slot) { return slot.model == model && slot.copies == serials; };
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), suits);
    if (found != idle_.rend()) {
      Slot slot = std::move(*found);
      idle_.erase(std::prev(found.base()));
      return slot;
    }
  }

  for (const auto& copy : copies) {
    if (copy) copy->AddReader(shared_from_this());
  }
  std::vector<Shape> all, inputs, outputs;
  for (const Input& input : ports.inputs) all.push_back({PortType(input.shape), input.shape.dims});
  for (const Weight& weight : ports.weights) all.push_back({weight.port, weight.shape.dims});
  std::vector<openvino::Port> given;
  std::vector<int> places(copies.size(), -1);
  for (const size_t i : model->takes) {
    places.at(i) = static_cast<int>(given.size());
    given.push_back(copies[i] ? copies[i]->memory : openvino::Port{});
    inputs.push_back(all[i]);
  }
  Slot slot{model, model->compiled.NewRequest(given), std::move(places), std::move(serials),
            std::vector<Slot::Staged>(copies.size())};
  for (const Shape& shape : ports.results) outputs.push_back({PortType(shape), shape.dims});
  outputs.resize(std::max(outputs.size(), slot.request.outputs.size()), {ports.real, {}});
  RequirePorts(slot.request.inputs, inputs);
  RequirePorts(slot.request.outputs, outputs);
  return slot;
}

// Returns whether all values are safe. A port that still has its value from an earlier launch is not written again.
bool Launcher::StageIn(Slot& slot, const Copies& copies, const Call& call, const Buffers& buffers, float loss_scale,
                       std::vector<float>& magnitudes) const {
  for (size_t i = 0; i < copies.size(); ++i) {
    const int place = slot.places[i];
    if (!copies[i] && place < 0) {
      slot.staged[i].largest = LargestOf(ports.inputs[i].shape, buffers.operands[i]);
    } else if (!copies[i]) {
      const Input& input = ports.inputs[i];
      const uint64_t serial = input.argument >= 0  ? call.arguments[input.argument]->serial
                              : input.is_invariant ? call.serial
                                                   : 0;
      const bool is_seed = ports.seeds[i], is_in_place = IsInPlace(input.shape) && !is_seed;
      const float factor = is_seed ? loss_scale : 1;
      if (is_in_place) slot.request.ReadFrom(place, buffers.operands[i]);
      if (serial == 0 || is_seed || serial != slot.staged[i].serial) {
        const openvino::Port& port = slot.request.inputs[place];
        const void* values = buffers.operands[i];
        slot.staged[i].serial = serial;
        slot.staged[i].largest = is_in_place ? LargestOf(input.shape, values)
                                             : factor * Stage(input.shape.Elements(), input.shape.type, values,
                                                              port.type, port.data.get(), factor);
        counters.bytes_copied += port.size;
      }
    }
    if (!IsSafe(magnitudes.emplace_back(copies[i] ? copies[i]->largest : slot.staged[i].largest))) return false;
  }
  return true;
}

bool Launcher::StageOut(const openvino::Request& request, const Buffers& buffers, float loss_scale,
                        std::vector<float>& magnitudes) const {
  bool is_safe = true;
  for (size_t i = 0; i < ports.results.size(); ++i) {
    const openvino::Port& port = request.outputs[i];
    const Shape& shape = ports.results[i];
    const float factor = ports.units[i] / (ports.gradients[i] ? loss_scale : 1);
    magnitudes.push_back(IsWrittenInPlace(i) ? LargestOf(shape, buffers.results[i])
                                             : Stage(shape.Elements(), port.type, port.data.get(), shape.type,
                                                     buffers.results[i], factor));
    counters.bytes_copied += port.size;
    is_safe &= IsSafe(magnitudes.back());
  }
  for (size_t i = ports.results.size(); i < request.outputs.size(); ++i) {
    float check;  // The NPU gives its limit in place of an infinity.
    is_safe &= Stage(1, ports.real, request.outputs[i].data.get(), PJRT_Buffer_Type_F32, &check) < ports.limit;
  }
  return is_safe;
}

void Launcher::Forget(uint64_t copy) {
  const auto reads_it = [&](const Slot& slot) { return std::count(slot.copies.begin(), slot.copies.end(), copy) > 0; };
  std::lock_guard lock(mutex_);
  idle_.erase(std::remove_if(idle_.begin(), idle_.end(), reads_it), idle_.end());
}

bool Launcher::Unload(const openvino::Core& core) {
  std::unique_lock lock(mutex_);
  if (models_.empty() || models_.at(kFirstModel)->compiled.core != core) return false;
  idle_.clear();
  models_.clear();
  lock.unlock();  // The destructors of copies take it.
  lender_.GiveUp();
  return true;
}

}  // namespace jax_npu
