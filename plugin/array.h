// The immutable contents of a buffer.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "census.h"
#include "shape.h"

namespace jax_npu {

class Program;

using Bytes = std::shared_ptr<std::byte>;

constexpr size_t kPageBytes = 4096;   // The NPU shares memory only in whole pages, and silently copies the rest.
constexpr size_t kXlaAlignment = 64;  // XLA:CPU views memory aligned to this, and copies the rest.

// The size is rounded up to the alignment.
Bytes Allocate(size_t size, size_t alignment);

// An array of XLA:CPU's.
struct HostArray {
  virtual ~HostArray() = default;
  virtual Bytes Read() const = 0;
};

// Its memory has one of two owners: we allocated it, or it is a result of the host program.
class Array : Census<Array> {
 public:
  explicit Array(Shape shape);
  Array(Shape shape, std::shared_ptr<HostArray> result);
  ~Array();

  Bytes Data();
  std::shared_ptr<Array> Copy();

  // `program` has compiled these contents in, and must be told when they go.
  void BindInto(std::weak_ptr<Program> program);

  const Shape shape;
  // Never reused, unlike an address, so equal serial numbers mean equal contents. Never 0.
  const uint64_t serial;
  // 0, or how `jax_npu.freeze` marked it. Only Python gives the numbers a meaning.
  std::atomic<int> mark{0};
  bool transferred = false;
  // The owner, or a view that is kept because making one is slow. Written only under the GIL.
  std::shared_ptr<HostArray> host;

 private:
  std::mutex mutex_;
  Bytes data_;
  std::vector<std::weak_ptr<Program>> bound_into_;
};

using Arrays = std::vector<std::shared_ptr<Array>>;

}  // namespace jax_npu
