#include "function.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace jax_npu {
namespace {

constexpr std::chrono::seconds kTimeThatCountsAsACall{10};  // Time counts too, so that rare calls get a retry.
constexpr int kLastPlainTag = 1;  // A higher tag asks for quantised weights, and so for other regions.

bool IsRetired(const Variant& variant) {
  if (variant.lifetime) {
    const uint64_t waited = (std::chrono::steady_clock::now() - variant.made) / kTimeThatCountsAsACall;
    if (std::max(variant.calls.load(), waited) >= variant.lifetime) return true;
  }
  return std::any_of(variant.regions.begin(), variant.regions.end(),
                     [](const auto& region) { return region->retired.load(); });
}

bool AskForOneFormat(int tag, int other) { return std::max(tag, kLastPlainTag) == std::max(other, kLastPlainTag); }

bool Serves(const Variant& variant, const Arrays& arguments) {
  for (size_t i = 0; i < variant.bound.size(); ++i) {
    if (variant.bound[i] && variant.bound[i] != arguments[i]->serial) return false;
    if (!AskForOneFormat(variant.tags[i], arguments[i]->tag)) return false;
  }
  return !IsRetired(variant);
}

// NaN is in every range, since no plan does better for it. This may take the GIL.
bool AreInRange(const Ranges& ranges, const Arrays& arguments) {
  for (const auto& [index, limits] : ranges) {
    const Magnitudes& found = arguments[index]->Measure();
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i] < limits[i].first || found[i] > limits[i].second) return false;
    }
  }
  return true;
}

// Gives each state's device copy to its result. The next call patches the stale rows.
void HandOverStates(Call& call, const Arrays& results) {
  const auto is_retired = [](const auto& region) { return region->retired.load(); };
  if (std::any_of(call.regions.begin(), call.regions.end(), is_retired)) return;  // The device may have been lost.
  for (auto& [key, state] : call.states) {
    if (state.result >= 0 && state.trip == call.trips[state.last_reader])
      GiveCopy(results[state.result]->serial, state.copy);
  }
}

}  // namespace

Run RunRegionDirectly(std::vector<size_t> operands, std::vector<Shape> results) {
  return [=](const std::shared_ptr<Call>& call) {
    Buffers buffers;
    for (size_t index : operands) buffers.operands.push_back(call->arguments[index]->Data().get());
    Arrays arrays;
    for (const Shape& shape : results) {
      buffers.results.push_back(arrays.emplace_back(std::make_shared<Array>(shape))->Data().get());
    }
    call->regions[0]->Run(*call, buffers);
    return arrays;
  };
}

Arrays Function::Run(Arrays arguments) {
  ++times->calls;
  const Stopwatch in_all(times->total);
  std::shared_ptr<Variant> variant = Find(arguments);
  if (!variant) {
    const Stopwatch compiling(times->compiles);
    variant = Specialize(arguments);
  }
  for (const auto& region : variant->regions) ++region->function_calls;
  times->calls_meanwhile += variant->is_stopgap;
  const std::shared_ptr<Call> call(new Call{std::move(arguments), variant->regions, *times});
  const Arrays computed = variant->run(call);
  ++variant->calls;
  HandOverStates(*call, computed);

  Arrays all;
  all.reserve(forwarded.size());
  auto next = computed.begin();
  for (const int argument : forwarded) all.push_back(argument < 0 ? *next++ : call->arguments[argument]);
  return all;
}

std::shared_ptr<Variant> Function::Find(const Arrays& arguments) {
  std::vector<std::shared_ptr<Variant>> serving;
  {
    std::lock_guard lock(mutex_);  // A thread that has the GIL may wait for it, so the ranges are tested without it.
    std::copy_if(variants_.begin(), variants_.end(), std::back_inserter(serving),
                 [&](const auto& variant) { return Serves(*variant, arguments); });
  }
  const auto found = std::find_if(serving.begin(), serving.end(),
                                  [&](const auto& variant) { return AreInRange(variant->ranges, arguments); });
  return found == serving.end() ? nullptr : *found;
}

std::shared_ptr<Variant> Function::FindAlike(const Terms& terms, const std::vector<int>& tags) {
  std::lock_guard lock(mutex_);
  const auto found = std::find_if(variants_.begin(), variants_.end(), [&](const auto& variant) {
    return variant->digest == terms.digest && variant->bound == terms.bound && !IsRetired(*variant) &&
           std::equal(tags.begin(), tags.end(), variant->tags.begin(), AskForOneFormat);
  });
  return found == variants_.end() ? nullptr : *found;
}

void Function::Add(std::shared_ptr<Variant> variant) {
  DropIf(IsRetired);
  std::lock_guard lock(mutex_);
  variants_.push_back(std::move(variant));
}

bool Function::Has(const std::shared_ptr<Variant>& variant) {
  std::lock_guard lock(mutex_);
  return std::count(variants_.begin(), variants_.end(), variant) > 0;
}

void Function::Replace(const std::shared_ptr<Variant>& variant, std::shared_ptr<Variant> successor) {
  std::lock_guard lock(mutex_);
  std::replace(variants_.begin(), variants_.end(), variant, successor);
  variants_.erase(std::remove(variants_.begin(), variants_.end(), nullptr), variants_.end());
}

void Function::Forget(uint64_t serial) {
  DropIf([&](const Variant& variant) { return std::count(variant.bound.begin(), variant.bound.end(), serial) > 0; });
}

void Function::DropIf(const std::function<bool(const Variant&)>& unwanted) {
  std::vector<std::shared_ptr<Variant>> previous;  // Destroyed after the lock is released.
  std::lock_guard lock(mutex_);
  previous.swap(variants_);
  std::copy_if(previous.begin(), previous.end(), std::back_inserter(variants_),
               [&](const auto& variant) { return !unwanted(*variant); });
}

}  // namespace jax_npu
