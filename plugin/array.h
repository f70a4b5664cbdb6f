// The immutable contents of a buffer.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "census.h"
#include "counters.h"
#include "lazy.h"
#include "shape.h"

namespace jax_npu {

class DeviceCopy;
class Function;

using Bytes = std::shared_ptr<std::byte>;

constexpr size_t kPageBytes = 4096;   // The NPU shares memory only in whole pages, and silently copies the rest.
constexpr size_t kXlaAlignment = 64;  // XLA:CPU views memory aligned to this, and copies the rest.

// Allocates aligned memory. The size is rounded up to the alignment.
Bytes Allocate(size_t size, size_t alignment);

// A serial number is never 0 and, unlike an address, never reused.
uint64_t NewSerial();

// The typical and the largest magnitude of an array's values. They are NaN if a value is, or if its type is not real.
using Magnitudes = std::array<float, 2>;

// An array that XLA:CPU holds.
struct HostArray {
  virtual ~HostArray() = default;
  virtual Bytes Read() const = 0;
};

// An array's memory is allocated by the plugin, is mapped from a file, or is a result of the host program.
class Array : Census<Array> {
 public:
  explicit Array(Shape shape);
  Array(Shape shape, std::shared_ptr<HostArray> result);
  ~Array();

  Bytes Data();
  std::shared_ptr<Array> Copy();
  // Measures a sample, once. Like Data, it may take the GIL.
  const Magnitudes& Measure();

  // Moves the contents to a mapped file in `folder`, unless CopyToFile fails. Nothing may be reading the array yet.
  void MoveToFile(const std::string& folder);
  bool IsInFile() const { return is_in_file_; }  // Then its memory is read-only.
  // If the array is in a file, frees the pages that reading it has brought into memory.
  void ReleasePages();

  // Notes that `function` has compiled these contents in, so that it is told when they are freed.
  void BindInto(std::weak_ptr<Function> function);
  // Notes that a device copy of the array with the serial number `owner` was made from this one too, and goes with it.
  void AddDependent(uint64_t owner, std::weak_ptr<DeviceCopy> copy);

  const Shape shape;
  Allocation allocation{shape.Bytes()};
  const uint64_t serial = NewSerial();  // Equal numbers mean equal contents.
  // The tag from `jax_npu.freeze` or `quantize`, or 0. Arrays with different tags above 1 need different variants.
  std::atomic<int> tag{0};
  // Python's number for the first function that took it as a weight, or 0.
  std::atomic<int64_t> first_user{0};
  bool transferred = false;
  // XLA's array, which owns the memory or is a view that is kept since making one is slow. Set only under the GIL.
  std::shared_ptr<HostArray> host;

 private:
  std::mutex mutex_;
  Bytes data_;
  std::atomic<bool> is_in_file_{false};
  Lazy<Magnitudes> magnitudes_;
  std::vector<std::weak_ptr<Function>> bound_into_;
  std::vector<std::pair<uint64_t, std::weak_ptr<DeviceCopy>>> dependents_;
};

using Arrays = std::vector<std::shared_ptr<Array>>;

}  // namespace jax_npu
