#include "array.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "device_copy.h"
#include "program.h"

namespace jax_npu {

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
  for (const auto& weak : bound_into_) {
    if (auto program = weak.lock()) program->Forget(serial);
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

void Array::BindInto(std::weak_ptr<Program> program) {
  std::lock_guard lock(mutex_);
  const auto stale = [&](const auto& other) { return other.expired() || other.lock() == program.lock(); };
  bound_into_.erase(std::remove_if(bound_into_.begin(), bound_into_.end(), stale), bound_into_.end());
  bound_into_.push_back(std::move(program));
}

}  // namespace jax_npu
