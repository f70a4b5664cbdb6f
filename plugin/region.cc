#include "region.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "counters.h"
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
constexpr float kSymptomMargin = 2.0f;  // For the offset of an input, and the underflows of a result.
// Gradients that shrink against their seeds are those of a converging model, whose differences may start to cancel.
constexpr float kConvergenceMargin = 4.0f;
constexpr float kLargestWhole = 2048.0f;  // Half precision rounds counts beyond this, so no margin reaches across it.
constexpr int kMostLaunches = 4;          // Of one call, to find its loss scale.
// One pass after a failure may be luck, so this many passes do not widen the range.
constexpr int kPassesOwedAfterAFailure = 2;
// After this many failed comparisons in one call, the host answers the rest of its trips. Each failure costs several
// runs on the host, and a sampler or a solver cannot work with answers that come now from one side, now from the other.
constexpr int kMostFailuresInACall = 64;
// In seconds. A slower chain gets no upgrade, which would be one job: the kernel resets the NPU if a job takes 2 s.
constexpr double kLongestChainToJoin = 1.0;

struct Registry {
  std::mutex mutex;
  std::unordered_map<const Region*, std::weak_ptr<Region>> regions;
};
Registry& registry = *new Registry();  // Never destroyed: regions may outlive static destructors.

}  // namespace

bool Region::CheckedRange::Holds(float magnitude) const {
  return magnitude == 0 ? zero : low <= magnitude && magnitude <= high;
}

void Region::CheckedRange::Widen(float magnitude) {
  if (magnitude == 0) return void(zero = true);
  low = std::min(high == 0 ? INFINITY : low, magnitude / margin_below);
  high = std::max(high, std::min(magnitude * margin_above, magnitude <= kLargestWhole ? kLargestWhole : INFINITY));
}

Region::Region(std::shared_ptr<Launcher> launcher, Guards guards, uint64_t flops, Checker checker)
    : launcher_(std::move(launcher)),
      guards_(std::move(guards)),
      flops_(flops),
      checker_(std::move(checker)),
      has_gradients_(std::count(launcher_->ports.gradients.begin(), launcher_->ports.gradients.end(), true) > 0) {
  for (const bool is_wide : guards_.wide_margins) {
    checked_.push_back(is_wide ? CheckedRange{kWideMarginAbove, kWideMarginBelow}
                               : CheckedRange{kMarginAbove, kMarginBelow});
  }
  if (has_gradients_) checked_.push_back({kWideMarginAbove, kConvergenceMargin});
  checked_.insert(checked_.end(), launcher_->ports.inputs.size() + guards_.magnified.size(),
                  CheckedRange{kSymptomMargin, INFINITY});
}

Region::~Region() {
  std::lock_guard lock(registry.mutex);
  registry.regions.erase(this);
}

std::shared_ptr<Region> Region::Create(std::shared_ptr<Launcher> launcher, Guards guards, uint64_t flops,
                                       Checker checker) {
  std::shared_ptr<Region> region(new Region(std::move(launcher), std::move(guards), flops, std::move(checker)));
  std::lock_guard lock(registry.mutex);
  registry.regions[region.get()] = region;
  return region;
}

void Region::UnloadAll(const openvino::Core& core) {
  if (!core) return;
  std::vector<std::shared_ptr<Region>> alive;  // Destroyed after the registry's lock is released.
  {
    std::lock_guard lock(registry.mutex);
    for (const auto& [address, region] : registry.regions) alive.push_back(region.lock());
  }
  for (const auto& region : alive) {
    if (region && region->launcher_->Unload(core)) region->retired = true;
  }
  DropCopiesIn(core.get());
}

void Region::OfferUpgrades(std::vector<Mask> masks, std::map<size_t, uint64_t> waits, Ask ask) {
  upgrades_.Offer(std::move(masks), std::move(waits));
  ask_ = std::move(ask);
}

void Region::Run(Call& call, const Buffers& buffers) {
  const std::shared_ptr<void> span = tracing ? open_span(name) : nullptr;
  // Every trip counts, also one that the host answers, so that a device copy which missed it is known to be stale.
  call.CountTrip(launcher_.get());
  Attempt attempt = Try(call, buffers);
  CheckReason& reason = attempt.reason;
  if (reason == CheckReason::kNone && !retired && pace.KeepsCrawling(attempt.seconds)) {
    attempt = Try(call, buffers);
    if (reason == CheckReason::kNone && pace.Confirm(attempt.seconds)) {
      Attempt slow = attempt;
      slow.reason = CheckReason::kSlow;
      checker_(*this, call, buffers, slow);
    }
  }
  if (reason == CheckReason::kNone && guards_.verify && !WasChecked(attempt)) reason = CheckReason::kUnchecked;

  if (reason != CheckReason::kNone) {
    std::optional<Stopwatch> stopwatch;
    if (reason == CheckReason::kUnchecked) stopwatch.emplace(call.times.checks);
    const bool accepted = checker_(*this, call, buffers, attempt);
    if (!accepted) DropIfAtFault(attempt);
    if (reason == CheckReason::kUnchecked && !accepted) call.CountFailure(this);
    if (!accepted) {
      ++counters.host_fallbacks;
      call.times.host_flops += flops_;
      return;
    }
  }
  ++accepted_calls;
  counters.device_flops += flops_, call.times.device_flops += flops_;
  call.times.host_instead += static_cast<uint64_t>(pace.host_seconds() * 1e9);
}

Region::Attempt Region::Try(Call& call, const Buffers& buffers) {
  Attempt attempt;
  LaunchTimes::latest_seconds = 0;
  const uint64_t copied_before = CopiedBytes::by_this_thread;
  try {
    attempt.reason = Launch(call, buffers, attempt);
  } catch (const openvino::DeviceError& error) {
    attempt.reason = CheckReason::kDeviceError;
    attempt.error = error.what();
  } catch (const std::exception&) {
    if (DescribeCurrentException().code != PJRT_Error_Code_RESOURCE_EXHAUSTED) throw;
    attempt.reason = CheckReason::kOutOfMemory;
  }
  attempt.seconds = LaunchTimes::latest_seconds;
  call.times.bytes_copied += CopiedBytes::by_this_thread - copied_before;
  return attempt;
}

Region::CheckReason Region::Launch(Call& call, const Buffers& buffers, Attempt& attempt) {
  if (call.FailuresOf(this) >= kMostFailuresInACall) return CheckReason::kFailedOften;
  std::vector<float>& magnitudes = attempt.magnitudes;
  const std::vector<Input>& inputs = launcher_->ports.inputs;
  for (size_t i = 0; i < guards_.conditions.size(); ++i) {
    if (std::memchr(buffers.operands[inputs.size() + i], 0, guards_.conditions[i].Bytes()))
      return CheckReason::kBrokenCondition;
  }
  const size_t rows_in_use = upgrades_.RowsInUse(buffers);
  const auto model = launcher_->ModelFor(rows_in_use);
  attempt.rows = model->rows;
  const Launcher::Outcome outcome = has_gradients_ ? LaunchScaled(model, call, buffers, attempt)
                                                   : launcher_->Launch(model, call, buffers, 1, magnitudes);
  if (!launcher_->ports.is_chain || LaunchTimes::latest_seconds < kLongestChainToJoin) {
    for (const size_t rows : upgrades_.Due(rows_in_use)) ask_(*this, rows);
  }
  if (outcome == Launcher::Outcome::kUnsafeInput) return CheckReason::kUnsafeInput;
  if (outcome == Launcher::Outcome::kUnsafeResult) return CheckReason::kUnsafeResult;
  for (size_t i = 0; guards_.verify && i < inputs.size(); ++i) {
    magnitudes.push_back(guards_.wide_margins[i] ? 1 : OffsetOf(inputs[i].shape, buffers.operands[i], magnitudes[i]));
  }
  for (size_t i = 0; guards_.verify && i < guards_.magnified.size(); ++i) {
    const size_t result = guards_.magnified[i];
    const Launcher::Ports& ports = launcher_->ports;
    const float unit = ports.units[result] / (ports.gradients[result] ? attempt.loss_scale : 1);
    magnitudes.push_back(UnderflowsOf(ports.results[result], buffers.results[result], unit));
  }
  return CheckReason::kNone;
}

// Launches a backward pass, and again with another loss scale for as long as that suits its gradients better.
Launcher::Outcome Region::LaunchScaled(const std::shared_ptr<const Launcher::Model>& model, Call& call,
                                       const Buffers& buffers, Attempt& attempt) {
  std::vector<float>& magnitudes = attempt.magnitudes;
  const Launcher::Ports& ports = launcher_->ports;
  float largest_seed = 0;
  for (size_t i = 0; i < ports.inputs.size(); ++i) {
    if (ports.seeds[i]) largest_seed = std::max(largest_seed, LargestOf(ports.inputs[i].shape, buffers.operands[i]));
  }
  GainSearch search{gain_};
  for (int launches = 1;; ++launches) {
    magnitudes.clear();
    const float scale = attempt.loss_scale = LossScaleFor(search.gain, largest_seed);
    const Launcher::Outcome outcome = launcher_->Launch(model, call, buffers, scale, magnitudes);
    if (outcome == Launcher::Outcome::kUnsafeInput) return outcome;
    const float* results = &magnitudes[magnitudes.size() - ports.results.size()];
    float largest = 0;
    for (size_t i = 0; i < ports.results.size(); ++i) {
      if (ports.gradients[i]) largest = std::isnan(results[i]) ? INFINITY : std::max(largest, results[i]);
    }
    if (largest_seed > 0 && launches < kMostLaunches && search.Improve(largest)) continue;
    if (outcome == Launcher::Outcome::kDone) gain_ = search.gain;
    magnitudes.push_back(largest / search.gain);
    return outcome;
  }
}

void Region::NoteComparison(const Attempt& attempt, bool agreed) {
  const std::vector<float>& magnitudes = attempt.magnitudes;
  ++counters.host_checks;
  std::lock_guard lock(mutex_);
  passes_owed_ = agreed ? std::max(passes_owed_ - 1, 0) : kPassesOwedAfterAFailure + 1;
  for (size_t i = 0; passes_owed_ == 0 && i < magnitudes.size(); ++i) checked_[i].Widen(magnitudes[i]);
  if (agreed) passed_models_.insert(attempt.rows);
}

std::vector<Region::Passed> Region::passed() {
  std::lock_guard lock(mutex_);
  std::vector<Passed> ranges;
  for (const CheckedRange& range : checked_) ranges.emplace_back(range.low, range.high, range.zero);
  return ranges;
}

void Region::Restore(const std::vector<Passed>& ranges) {
  std::lock_guard lock(mutex_);
  for (size_t i = 0; ranges.size() == checked_.size() && i < ranges.size(); ++i) {
    std::tie(checked_[i].low, checked_[i].high, checked_[i].zero) = ranges[i];
  }
}

std::set<size_t> Region::passed_models() {
  std::lock_guard lock(mutex_);
  return passed_models_;
}

void Region::RestorePassedModels(std::set<size_t> rows) {
  std::lock_guard lock(mutex_);
  passed_models_ = std::move(rows);
}

bool Region::WasChecked(const Attempt& attempt) {
  std::lock_guard lock(mutex_);
  return passed_models_.count(attempt.rows) &&
         std::equal(checked_.begin(), checked_.end(), attempt.magnitudes.begin(),
                    [](const CheckedRange& range, float magnitude) { return range.Holds(magnitude); });
}

// Drops an upgrade if the device failed, or if its results are wrong or not finite and it has never passed a
// comparison. A model with more rows then takes its calls.
void Region::DropIfAtFault(const Attempt& attempt) {
  const bool is_wrong = attempt.reason == CheckReason::kUnchecked || attempt.reason == CheckReason::kUnsafeResult;
  const bool is_suspect = is_wrong && !passed_models().count(attempt.rows);
  if (attempt.rows != kFirstModel && (is_suspect || attempt.reason == CheckReason::kDeviceError))
    launcher_->Drop(attempt.rows);
}

}  // namespace jax_npu
