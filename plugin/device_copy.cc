#include "device_copy.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <unordered_map>
#include <utility>
#include <vector>

#include "launcher.h"
#include "staging.h"

namespace jax_npu {
namespace {

using Copies = std::unordered_multimap<uint64_t, std::shared_ptr<DeviceCopy>>;

// No copy may be destroyed under this mutex, since its destructor takes other locks.
struct Store {
  std::mutex mutex;
  Copies copies;

  Copies::iterator Find(uint64_t array, const CopyKey& key) {
    const auto [first, last] = copies.equal_range(array);
    const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second->key == key; });
    return found == last ? copies.end() : found;
  }
};
Store& store = *new Store();  // Never destroyed, since arrays may outlive static destructors.

// Writes elements of this many bytes `stride` bytes apart.
template <size_t kBytes>
void Spread(const std::vector<std::byte>& elements, std::byte* to, size_t stride) {
  for (size_t at = 0; at < elements.size(); at += kBytes, to += stride) std::memcpy(to, &elements[at], kBytes);
}

}  // namespace

DeviceCopy::DeviceCopy(const openvino::CompiledModel& model, CopyKey key, const Shape& shape)
    : key(std::move(key)), memory(model.NewMemory({this->key.type, shape.dims})) {}

DeviceCopy::DeviceCopy(CopyKey key, const Shape& shape, Bytes values)
    : key(std::move(key)),
      memory{Borrowed(std::move(values), shape.Bytes()), shape.Bytes(), shape.type},
      largest(LargestOf(shape, memory.data.get())) {}

DeviceCopy::~DeviceCopy() {
  for (const auto& reader : readers_) {
    if (const auto launcher = reader.lock()) launcher->Forget(serial);
  }
}

void DeviceCopy::Fill(const Shape& shape, const void* values) {
  largest = 0;
  Write(shape, values, 0, shape.Elements());
  counters.bytes_copied += memory.size;
  stale_rows.clear();
}

void DeviceCopy::Fill(const Layout& layout, Array& array) {
  const PJRT_Buffer_Type type = IsReal(memory.type) ? array.shape.type : memory.type;  // Integers are only bytes.
  largest = layout.Write(type, array.Data().get(), memory.type, memory.data.get());
  counters.bytes_copied += memory.size;
}

void DeviceCopy::Patch(const Shape& shape, const void* values) {
  const size_t count = shape.Elements();
  for (const auto& [axis, row] : stale_rows) {
    const size_t run = std::accumulate(shape.dims.begin() + axis + 1, shape.dims.end(), size_t{1}, std::multiplies());
    for (size_t at = row * run; at < count; at += shape.dims[axis] * run) Write(shape, values, at, run);
    counters.bytes_copied += memory.size / shape.dims[axis];
  }
  stale_rows.clear();
}

void DeviceCopy::Write(const Shape& shape, const void* values, size_t first, size_t count) {
  const size_t from_bytes = shape.ElementBytes(), to_bytes = Shape{memory.type, {}}.ElementBytes();
  const auto convert = [&](size_t at, size_t length, std::byte* to) {
    const std::byte* from = static_cast<const std::byte*>(values) + at * from_bytes;
    largest = LargerOf(largest, Stage(length, shape.type, from, memory.type, to));
  };
  if (std::is_sorted(key.order.begin(), key.order.end()))
    return convert(first, count, memory.data.get() + first * to_bytes);

  std::vector<size_t> strides(shape.dims.size());  // In the copy, in bytes, for each axis of the array.
  size_t stride = to_bytes;
  for (auto axis = key.order.rbegin(); axis != key.order.rend(); ++axis) {
    strides[*axis] = std::exchange(stride, stride * shape.dims[*axis]);
  }
  const size_t length = std::min<size_t>(count, shape.dims.back());
  std::vector<std::byte> run(length * to_bytes);
  for (size_t at = first; at < first + count; at += length) {
    std::byte* to = memory.data.get();
    for (size_t axis = strides.size(), rest = at; axis-- > 0; rest /= shape.dims[axis]) {
      to += rest % shape.dims[axis] * strides[axis];
    }
    convert(at, length, run.data());
    (to_bytes == 1 ? Spread<1> : to_bytes == 2 ? Spread<2> : Spread<4>)(run, to, strides.back());
  }
}

void DeviceCopy::AddReader(const std::shared_ptr<Launcher>& launcher) {
  std::lock_guard lock(mutex_);
  const auto is_stale = [&](const auto& other) { return other.expired() || other.lock() == launcher; };
  readers_.erase(std::remove_if(readers_.begin(), readers_.end(), is_stale), readers_.end());
  readers_.push_back(launcher);
}

std::shared_ptr<DeviceCopy> FindCopy(uint64_t array, const CopyKey& key) {
  std::lock_guard lock(store.mutex);
  const auto found = store.Find(array, key);
  return found == store.copies.end() ? nullptr : found->second;
}

std::shared_ptr<DeviceCopy> TakeCopy(uint64_t array, const CopyKey& key) {
  std::lock_guard lock(store.mutex);
  const auto found = store.Find(array, key);
  return found == store.copies.end() ? nullptr : std::move(store.copies.extract(found).mapped());
}

std::shared_ptr<DeviceCopy> GiveCopy(uint64_t array, std::shared_ptr<DeviceCopy> copy) {
  std::lock_guard lock(store.mutex);
  const auto found = store.Find(array, copy->key);
  return (found == store.copies.end() ? store.copies.emplace(array, copy) : found)->second;
}

bool TakeBackCopy(uint64_t array, const std::shared_ptr<DeviceCopy>& copy) {
  std::lock_guard lock(store.mutex);  // A launch gets its reference under this lock, and holds it until it has ended.
  const auto found = store.Find(array, copy->key);
  const bool is_stored = found != store.copies.end() && found->second == copy;
  if (copy.use_count() > 1 + is_stored) return false;
  std::atomic_thread_fence(std::memory_order_acquire);  // `use_count` alone would not order us after the last reader.
  if (is_stored) store.copies.erase(found);
  return true;
}

void DropCopiesOf(uint64_t array) {
  std::vector<Copies::node_type> dropped;
  std::lock_guard lock(store.mutex);
  while (auto entry = store.copies.extract(array)) dropped.push_back(std::move(entry));
}

void DropCopiesIn(const ov_core_t* driver) {
  Copies previous;
  std::lock_guard lock(store.mutex);
  previous.swap(store.copies);
  for (const auto& entry : previous) {
    if (entry.second->key.driver != driver) store.copies.insert(entry);
  }
}

}  // namespace jax_npu
