#include "array.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "device_copy.h"
#include "function.h"
#include "os.h"
#include "staging.h"

namespace jax_npu {
namespace {

constexpr size_t kSamples = 1 << 12;  // jax_npu/runtime/arrays/handles.py plans for the same sample.

// `Bits` is an integer as wide as an element.
template <typename Bits>
Magnitudes MagnitudesOf(const Shape& shape, const void* values) {
  const size_t count = shape.Elements(), stride = count / kSamples | 1;
  std::vector<Bits> picked((count + stride - 1) / stride);
  for (size_t i = 0; i < picked.size(); ++i) picked[i] = static_cast<const Bits*>(values)[i * stride];
  std::vector<float> sample(picked.size());
  const float largest = Stage(sample.size(), shape.type, picked.data(), PJRT_Buffer_Type_F32, sample.data());
  double total = 0;
  for (const float value : sample) total += std::abs(value);
  return {static_cast<float>(total / static_cast<double>(sample.size())), largest};
}

}  // namespace

uint64_t NewSerial() {
  static std::atomic<uint64_t> last{0};
  return ++last;
}

Bytes Allocate(size_t size, size_t alignment) {
  const size_t rounded = std::max<size_t>(1, (size + alignment - 1) / alignment) * alignment;
  const auto align = static_cast<std::align_val_t>(alignment);
  return {static_cast<std::byte*>(::operator new(rounded, align)),
          [align](std::byte* data) { ::operator delete(data, align); }};
}

Array::Array(Shape shape) : shape(std::move(shape)), data_(Allocate(this->shape.Bytes(), kXlaAlignment)) {}

Array::Array(Shape shape, std::shared_ptr<HostArray> result) : shape(std::move(shape)), host(std::move(result)) {}

Array::~Array() {
  DropCopiesOf(serial);
  for (const auto& [owner, weak] : dependents_) {
    if (const auto copy = weak.lock()) TakeCopy(owner, copy->key);
  }
  for (const auto& weak : bound_into_) {
    if (auto function = weak.lock()) function->Forget(serial);
  }
}

Bytes Array::Data() {
  if (std::lock_guard lock(mutex_); data_) return data_;
  Bytes data = shape.Bytes() == 0 ? Allocate(0, kXlaAlignment) : host->Read();  // Takes the GIL, so no lock is held.
  std::lock_guard lock(mutex_);
  if (!data_) data_ = std::move(data);
  return data_;
}

std::shared_ptr<Array> Array::Copy() {
  auto copy = std::make_shared<Array>(shape);
  std::memcpy(copy->Data().get(), Data().get(), shape.Bytes());
  return copy;
}

const Magnitudes& Array::Measure() {
  return magnitudes_.Get([&]() -> Magnitudes {
    if (!IsReal(shape.type)) return {NAN, NAN};
    const auto measure = shape.type == PJRT_Buffer_Type_F32 ? MagnitudesOf<uint32_t> : MagnitudesOf<uint16_t>;
    const Magnitudes magnitudes = measure(shape, Data().get());
    ReleasePages();
    return magnitudes;
  });
}

void Array::MoveToFile(const std::string& folder) {
  Bytes mapped = CopyToFile(folder, Data().get(), shape.Bytes());
  if (!mapped) return;
  std::lock_guard lock(mutex_);
  data_.swap(mapped);
  is_in_file_ = true;
}

void Array::ReleasePages() {
  if (is_in_file_) jax_npu::ReleasePages(Data().get(), shape.Bytes());
}

void Array::BindInto(std::weak_ptr<Function> function) {
  std::lock_guard lock(mutex_);
  const auto stale = [&](const auto& other) { return other.expired() || other.lock() == function.lock(); };
  bound_into_.erase(std::remove_if(bound_into_.begin(), bound_into_.end(), stale), bound_into_.end());
  bound_into_.push_back(std::move(function));
}

void Array::AddDependent(uint64_t owner, std::weak_ptr<DeviceCopy> copy) {
  std::lock_guard lock(mutex_);
  const auto is_gone = [](const auto& dependent) { return dependent.second.expired(); };
  dependents_.erase(std::remove_if(dependents_.begin(), dependents_.end(), is_gone), dependents_.end());
  dependents_.emplace_back(owner, std::move(copy));
}

}  // namespace jax_npu
