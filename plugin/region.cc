#include "region.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "error.h"
#include "staging.h"

namespace jax_npu {
namespace {

// A comparison that passes also covers magnitudes this many times larger and smaller.
// The margin above is narrower, since overflow sets in suddenly and underflow gradually.
constexpr float kMarginAbove = 1.25f;
constexpr float kMarginBelow = 2.0f;
constexpr float kWideMarginAbove = 8.0f;
constexpr float kWideMarginBelow = 64.0f;
constexpr float kOffsetMargin = 2.0f;
// One pass after a failure may be luck, so this many passes do not widen the range.
constexpr int kPassesOwedAfterAFailure = 2;
constexpr float kHalfMax = 65504.0f;
constexpr float kHalfTiny = 0x1p-17f;

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::weak_ptr<Region>> regions;
};
Registry& registry = *new Registry();  // Never destroyed: regions may outlive static destructors.
std::atomic<int64_t> last_id{0};
std::atomic<int> launches_until_error{0};

// Checks the ports against the region's shapes. Copies use those shapes, so a changed port would overrun the heap.
void RequirePorts(const std::vector<openvino::Port>& ports, std::vector<Shape> shapes, size_t count) {
  shapes.resize(count, Shape{PJRT_Buffer_Type_F32, {}});
  const auto fits = [](const openvino::Port& port, Shape shape) {
    if (shape.type == PJRT_Buffer_Type_BF16) shape.type = PJRT_Buffer_Type_F32;
    return port.type == shape.type && port.size == shape.Bytes();
  };
  if (!std::equal(ports.begin(), ports.end(), shapes.begin(), shapes.end(), fits)) {
    throw std::runtime_error("the compiled model has other ports than the region that it was compiled from");
  }
}

}  // namespace

void InjectDeviceError(int launches) { launches_until_error = launches; }

bool Region::CheckedRange::Holds(float magnitude) const {
  return magnitude == 0 ? zero : low <= magnitude && magnitude <= high;
}

void Region::CheckedRange::Widen(float magnitude) {
  if (magnitude == 0) return void(zero = true);
  low = high == 0 ? magnitude / margin_below : std::min(low, magnitude / margin_below);
  high = std::max(high, magnitude * margin_above);
}

Region::Region(openvino::CompiledModel model, Signature signature, Checker checker)
    : id(++last_id),
      signature_(std::move(signature)),
      checker_(std::move(checker)),
      model_(std::make_shared<openvino::CompiledModel>(std::move(model))) {
  for (const bool is_wide : signature_.wide_margins) {
    checked_.push_back(is_wide ? CheckedRange{kWideMarginAbove, kWideMarginBelow}
                               : CheckedRange{kMarginAbove, kMarginBelow});
  }
  checked_.insert(checked_.end(), signature_.inputs.size(), CheckedRange{kOffsetMargin, INFINITY});
}

Region::~Region() {
  std::lock_guard lock(registry.mutex);
  registry.regions.erase(id);
}

std::shared_ptr<Region> Region::Create(openvino::CompiledModel model, Signature signature, Checker checker) {
  std::shared_ptr<Region> region(new Region(std::move(model), std::move(signature), std::move(checker)));
  std::lock_guard lock(registry.mutex);
  registry.regions[region->id] = region;
  return region;
}

std::shared_ptr<Region> Region::WithId(int64_t id) {
  std::lock_guard lock(registry.mutex);
  if (const auto found = registry.regions.find(id); found != registry.regions.end()) {
    if (auto region = found->second.lock()) return region;
  }
  throw Error(PJRT_Error_Code_NOT_FOUND, "jax-npu has no region " + std::to_string(id));
}

void Region::UnloadAll(const openvino::Core& core) {
  std::vector<std::shared_ptr<Region>> alive;  // Destroyed after the registry's lock is released.
  {
    std::lock_guard lock(registry.mutex);
    for (const auto& [id, region] : registry.regions) alive.push_back(region.lock());
  }
  for (const auto& region : alive) {
    if (!region) continue;
    std::lock_guard lock(region->mutex_);
    if (!region->model_ || region->model_->core != core) continue;
    region->idle_requests_.clear();
    region->model_.reset();
    region->retired = true;
  }
}

void Region::Run(const Call& call) {
  const std::shared_ptr<void> span = tracing ? open_span(name) : nullptr;
  std::vector<float> magnitudes;
  std::string error;
  CheckReason reason;
  try {
    reason = Launch(call, magnitudes);
  } catch (const std::runtime_error& failure) {
    reason = CheckReason::kDeviceError;
    error = failure.what();
  }
  if (reason == CheckReason::kNone && signature_.verify && !WasChecked(magnitudes)) reason = CheckReason::kUnchecked;

  if (reason != CheckReason::kNone) {
    const bool accepted = checker_(*this, call, reason, error);
    if (reason == CheckReason::kUnchecked) NoteComparison(magnitudes, accepted);
    if (!accepted) return void(++counters.host_fallbacks);
  }
  ++accepted_calls;
  counters.device_flops += signature_.flops;
}

Region::CheckReason Region::Launch(const Call& call, std::vector<float>& magnitudes) {
  std::unique_lock lock(mutex_);
  const auto model = model_;
  if (!model) throw std::runtime_error("it was lost");
  std::optional<openvino::Request> request;
  if (!idle_requests_.empty()) {
    request = std::move(idle_requests_.back());
    idle_requests_.pop_back();
  }
  lock.unlock();
  if (!request) {
    request = model->NewRequest();
    RequirePorts(request->inputs, signature_.inputs, signature_.inputs.size());
    RequirePorts(request->outputs, signature_.results, std::max(signature_.results.size(), request->outputs.size()));
  }
  const CheckReason reason = LaunchOn(*request, call, magnitudes);  // A request that fails is not used again.
  lock.lock();
  if (model_) idle_requests_.push_back(std::move(*request));
  return reason;
}

Region::CheckReason Region::LaunchOn(const openvino::Request& request, const Call& call,
                                     std::vector<float>& magnitudes) const {
  const auto& [inputs, conditions, results, wide_margins, flops, limit, verify] = signature_;
  // A tensor of tiny values counts as unsafe only if no comparison with the host will show whether it matters.
  const auto is_safe = [floor = !verify && limit <= kHalfMax ? kHalfTiny : 0, ceiling = limit](float magnitude) {
    return magnitude == 0 || (floor <= magnitude && magnitude < ceiling);
  };
  for (size_t i = 0; i < conditions.size(); ++i) {
    if (std::memchr(call.operands[inputs.size() + i], 0, conditions[i].Bytes())) return CheckReason::kBrokenCondition;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    magnitudes.push_back(StageIn(inputs[i], call.operands[i], request.inputs[i].data.get()));
    if (!is_safe(magnitudes.back())) return CheckReason::kUnsafeInput;
  }

  ++counters.region_calls;
  if (launches_until_error > 0 && --launches_until_error == 0) throw std::runtime_error("injected device error");
  request.Infer();

  for (size_t i = results.size(); i < request.outputs.size(); ++i) {
    if (!std::isfinite(*reinterpret_cast<const float*>(request.outputs[i].data.get())))
      return CheckReason::kUnsafeResult;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    magnitudes.push_back(StageOut(results[i], request.outputs[i].data.get(), call.results[i]));
    if (!is_safe(magnitudes.back())) return CheckReason::kUnsafeResult;
  }
  for (size_t i = 0; verify && i < inputs.size(); ++i) {
    magnitudes.push_back(wide_margins[i] ? 1 : OffsetOf(inputs[i], call.operands[i], magnitudes[i]));
  }
  return CheckReason::kNone;
}

void Region::NoteComparison(const std::vector<float>& magnitudes, bool agreed) {
  ++counters.host_checks;
  std::lock_guard lock(mutex_);
  passes_owed_ = agreed ? std::max(passes_owed_ - 1, 0) : kPassesOwedAfterAFailure + 1;
  for (size_t i = 0; passes_owed_ == 0 && i < magnitudes.size(); ++i) checked_[i].Widen(magnitudes[i]);
}

bool Region::WasChecked(const std::vector<float>& magnitudes) {
  std::lock_guard lock(mutex_);
  return std::equal(checked_.begin(), checked_.end(), magnitudes.begin(),
                    [](const CheckedRange& range, float magnitude) { return range.Holds(magnitude); });
}

}  // namespace jax_npu
