// An array's value as regions want it, in memory that the device reads in place.
//
// A device copy belongs to its array, so every function shares it, and it is freed with the array, unless it is
// only lent to it (see lender.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "array.h"
#include "census.h"
#include "layout.h"
#include "openvino.h"
#include "shape.h"

namespace jax_npu {

class Launcher;

// What tells the copies of one array apart.
struct CopyKey {
  bool operator==(const CopyKey& other) const {
    return type == other.type && driver == other.driver && layout == other.layout && order == other.order;
  }

  std::string layout;         // Python's name for how a weight is arranged. It is empty for state.
  std::vector<size_t> order;  // The order in which a state has its axes. It is empty for a weight.
  PJRT_Buffer_Type type;
  const ov_core_t* driver;  // The core whose driver owns the memory, or null for plain memory.
};

class DeviceCopy : Census<DeviceCopy> {
 public:
  // Allocates room for this shape in the key's type. It must be filled before it is read.
  DeviceCopy(const openvino::CompiledModel& model, CopyKey key, const Shape& shape);
  // Shares `values`, which the device can read as they are, and which never change.
  DeviceCopy(CopyKey key, const Shape& shape, Bytes values);
  // Drops the requests that point into its memory.
  ~DeviceCopy();

  // Converts `values`, which have this shape, to the key's type.
  void Fill(const Shape& shape, const void* values);
  void Fill(const Layout& layout, Array& array);
  // Copies only the stale rows of `values`.
  void Patch(const Shape& shape, const void* values);
  void AddReader(const std::shared_ptr<Launcher>& launcher);

  const uint64_t serial = NewSerial();
  const CopyKey key;
  const openvino::Port memory;
  float largest = 0;                                // No value in it has a larger magnitude.
  std::set<std::pair<size_t, int32_t>> stale_rows;  // Each is an axis, and a position along it.

 private:
  // Converts a range of elements. It must lie within one row of the last axis, or cover whole rows.
  void Write(const Shape& shape, const void* values, size_t first, size_t count);

  std::mutex mutex_;
  std::vector<std::weak_ptr<Launcher>> readers_;
};

// These take the serial number of the array that a copy belongs to. Both return null if it has no such copy.
std::shared_ptr<DeviceCopy> FindCopy(uint64_t array, const CopyKey& key);
std::shared_ptr<DeviceCopy> TakeCopy(uint64_t array, const CopyKey& key);
// Returns the array's copy with that key, which is an earlier one if another thread was quicker.
std::shared_ptr<DeviceCopy> GiveCopy(uint64_t array, std::shared_ptr<DeviceCopy> copy);
// Returns whether the caller's reference is now the only one, so that it may overwrite the copy. The array, which may
// be gone, loses the copy only then.
bool TakeBackCopy(uint64_t array, const std::shared_ptr<DeviceCopy>& copy);
void DropCopiesOf(uint64_t array);
void DropCopiesIn(const ov_core_t* driver);

}  // namespace jax_npu
