#include "program.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace jax_npu {
namespace {

constexpr std::chrono::seconds kTimeThatCountsAsACall{10};  // Time counts too, so that rare calls get a retry.

bool IsRetired(const Variant& variant) {
  if (variant.lifetime) {
    const uint64_t waited = (std::chrono::steady_clock::now() - variant.made) / kTimeThatCountsAsACall;
    if (std::max(variant.calls, waited) >= variant.lifetime) return true;
  }
  return std::any_of(variant.regions.begin(), variant.regions.end(),
                     [](const auto& region) { return region->retired.load(); });
}

}  // namespace

Run RunRegionDirectly(std::shared_ptr<Region> region, std::vector<size_t> operands, std::vector<Shape> results) {
  return [=](const Arrays& arguments) {
    Region::Call call;
    for (size_t index : operands) call.operands.push_back(arguments[index]->Data().get());
    Arrays arrays;
    for (const Shape& shape : results) {
      call.results.push_back(arrays.emplace_back(std::make_shared<Array>(shape))->Data().get());
    }
    region->Run(call);
    return arrays;
  };
}

Arrays Program::Run(const Arrays& arguments) {
  std::shared_ptr<Variant> variant = observing ? nullptr : Find(arguments);
  if (!variant) variant = Specialize(arguments);
  for (const auto& region : variant->regions) ++region->function_calls;
  if (variant->lifetime) {
    std::lock_guard lock(mutex_);
    ++variant->calls;
  }
  return variant->run(arguments);
}

bool Program::Serves(const Variant& variant, const Arrays& arguments) const {
  for (size_t i = 0; i < variant.bound.size(); ++i) {
    const bool must_bind = arguments[i]->tag != 0 && !donated[i];
    if (variant.bound[i] ? variant.bound[i] != arguments[i]->serial : must_bind) return false;
  }
  return !IsRetired(variant);
}

std::shared_ptr<Variant> Program::Find(const Arrays& arguments) {
  std::lock_guard lock(mutex_);
  const auto found = std::find_if(variants_.rbegin(), variants_.rend(),
                                  [&](const auto& variant) { return Serves(*variant, arguments); });
  return found == variants_.rend() ? nullptr : *found;
}

void Program::Add(std::shared_ptr<Variant> variant, const Arrays& arguments) {
  for (size_t i = 0; i < variant->bound.size(); ++i) {
    if (variant->bound[i]) arguments[i]->BindInto(weak_from_this());
  }
  DropIf(IsRetired);
  std::lock_guard lock(mutex_);
  variants_.push_back(std::move(variant));
}

void Program::Forget(uint64_t serial) {
  DropIf([&](const Variant& variant) { return std::count(variant.bound.begin(), variant.bound.end(), serial) > 0; });
}

void Program::DropIf(const std::function<bool(const Variant&)>& unwanted) {
  std::vector<std::shared_ptr<Variant>> previous;  // Destroyed after the lock is released.
  std::lock_guard lock(mutex_);
  previous.swap(variants_);
  std::copy_if(previous.begin(), previous.end(), std::back_inserter(variants_),
               [&](const auto& variant) { return !unwanted(*variant); });
}

}  // namespace jax_npu
