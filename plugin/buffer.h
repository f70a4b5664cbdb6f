#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "array.h"
#include "device.h"

struct PJRT_Buffer {
  PJRT_Buffer(std::shared_ptr<jax_npu::Array> array, PJRT_Memory* memory);
  // A buffer that never had contents. It counts as deleted.
  PJRT_Buffer(jax_npu::Shape shape, PJRT_Memory* memory) : shape(std::move(shape)), memory(memory) {}

  // Throws if the buffer is deleted. A caller's reference keeps the contents alive through a concurrent Delete.
  std::shared_ptr<jax_npu::Array> Contents() const;
  bool IsDeleted() const { return std::atomic_load(&array_) == nullptr; }
  void Delete() { std::atomic_store(&array_, {}); }

  const jax_npu::Shape shape;
  PJRT_Memory* const memory;

 private:
  std::shared_ptr<jax_npu::Array> array_;
};

namespace jax_npu {

// JAX offers no way from a jax.Array to its PJRT buffer. So `ask_for_pointer` calls its unsafe_buffer_pointer(), and
// this returns the contents that PJRT was asked about: null if the array is not one of ours.
std::shared_ptr<Array> IdentifyArray(const std::function<void()>& ask_for_pointer);

}  // namespace jax_npu
