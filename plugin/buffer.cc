#include "buffer.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "api.h"
#include "client.h"
#include "event.h"

PJRT_Buffer::PJRT_Buffer(std::shared_ptr<jax_npu::Array> array, PJRT_Memory* memory)
    : shape(array->shape), memory(memory), array_(std::move(array)) {}

std::shared_ptr<jax_npu::Array> PJRT_Buffer::Contents() const {
  if (auto array = std::atomic_load(&array_)) return array;
  throw jax_npu::Error(PJRT_Error_Code_INVALID_ARGUMENT, "Buffer has been deleted or donated.");
}

namespace jax_npu {
namespace {

thread_local std::weak_ptr<Array> last_pointed_at;

std::vector<int64_t> DenseStrides(const Shape& shape, const int64_t* minor_to_major = nullptr) {
  const size_t rank = shape.dims.size();
  std::vector<int64_t> strides(rank);
  int64_t stride = shape.ElementBytes();
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis = minor_to_major ? minor_to_major[i] : rank - 1 - i;
    strides[axis] = stride;
    stride *= shape.dims[axis];
  }
  return strides;
}

void CopyStrided(const Shape& shape, const std::byte* from, const int64_t* from_strides, std::byte* to,
                 const int64_t* to_strides) {
  if (shape.Bytes() == 0) return;
  // Trailing axes that are dense on both sides move as one run.
  size_t rank = shape.dims.size();
  int64_t run = shape.ElementBytes();
  while (rank > 0 && (shape.dims[rank - 1] == 1 || (from_strides[rank - 1] == run && to_strides[rank - 1] == run))) {
    run *= shape.dims[--rank];
  }
  const auto copy = [&](const auto& self, size_t axis, const std::byte* source, std::byte* target) -> void {
    if (axis == rank) return void(std::memcpy(target, source, run));
    for (int64_t i = 0; i < shape.dims[axis]; ++i) {
      self(self, axis + 1, source + i * from_strides[axis], target + i * to_strides[axis]);
    }
  };
  copy(copy, 0, from, to);
}

// Copies a host array, even when JAX asks for zero-copy, since the user may change the NumPy array afterwards.
void FromHost(PJRT_Client_BufferFromHostBuffer_Args& args) {
  auto array = std::make_shared<Array>(Shape{args.type, {args.dims, args.dims + args.num_dims}});
  array->transferred = true;
  const std::vector<int64_t> dense = DenseStrides(array->shape);
  CopyStrided(array->shape, static_cast<const std::byte*>(args.data),
              args.num_byte_strides ? args.byte_strides : dense.data(), array->Data().get(), dense.data());
  args.buffer = new PJRT_Buffer(std::move(array), args.memory ? args.memory : &args.client->device.own);
  args.done_with_host_buffer = ReadyEvent();
}

void ToHost(PJRT_Buffer_ToHostBuffer_Args& args) {
  const Shape& shape = args.src->shape;
  if (args.dst == nullptr) {
    args.dst_size = shape.Bytes();
  } else if (args.dst_size < shape.Bytes()) {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "the host buffer is smaller than the array");
  } else {
    const bool tiled = args.host_layout && args.host_layout->type == PJRT_Buffer_MemoryLayout_Type_Tiled;
    CopyStrided(shape, args.src->Contents()->Data().get(), DenseStrides(shape).data(),
                static_cast<std::byte*>(args.dst),
                DenseStrides(shape, tiled ? args.host_layout->tiled.minor_to_major : nullptr).data());
  }
  args.event = ReadyEvent();
}

void* PointerTo(const PJRT_Buffer* buffer) {
  const auto array = buffer->Contents();
  last_pointed_at = array;
  return array->Data().get();
}

}  // namespace

std::shared_ptr<Array> IdentifyArray(const std::function<void()>& ask_for_pointer) {
  last_pointed_at.reset();
  ask_for_pointer();
  return last_pointed_at.lock();
}

void AddBufferEntries(PJRT_Api& api) {
  api.PJRT_Client_BufferFromHostBuffer = ENTRY(FromHost(args));
  api.PJRT_Buffer_ToHostBuffer = ENTRY(ToHost(args));
  api.PJRT_Buffer_CopyToMemory =
      ENTRY(args.dst_buffer = new PJRT_Buffer(args.buffer->Contents()->Copy(), args.dst_memory));
  api.PJRT_Buffer_CopyToDevice =
      ENTRY(args.dst_buffer = new PJRT_Buffer(args.buffer->Contents()->Copy(), &args.dst_device->own));

  api.PJRT_Buffer_Destroy = ENTRY(delete args.buffer);
  api.PJRT_Buffer_Delete = ENTRY(args.buffer->Delete());
  api.PJRT_Buffer_IsDeleted = ENTRY(args.is_deleted = args.buffer->IsDeleted());
  api.PJRT_Buffer_ReadyEvent = ENTRY(args.event = ReadyEvent());

  api.PJRT_Buffer_ElementType = ENTRY(args.type = args.buffer->shape.type);
  api.PJRT_Buffer_Dimensions = ENTRY(Expose(args.buffer->shape.dims, args.dims, args.num_dims));
  api.PJRT_Buffer_UnpaddedDimensions = ENTRY(Expose(args.buffer->shape.dims, args.unpadded_dims, args.num_dims));
  api.PJRT_Buffer_DynamicDimensionIndices = ENTRY(args.dynamic_dim_indices = nullptr, args.num_dynamic_dims = 0);
  api.PJRT_Buffer_OnDeviceSizeInBytes = ENTRY(args.on_device_size_in_bytes = args.buffer->shape.Bytes());
  api.PJRT_Buffer_Device = ENTRY(args.device = args.buffer->memory->device);
  api.PJRT_Buffer_Memory = ENTRY(args.memory = args.buffer->memory);

  // A buffer claims not to be on the CPU. Otherwise NumPy arrays would view it, and donating it would change them.
  api.PJRT_Buffer_IsOnCpu = ENTRY(args.is_on_cpu = false);
  api.PJRT_Buffer_UnsafePointer = ENTRY(args.buffer_pointer = reinterpret_cast<uintptr_t>(PointerTo(args.buffer)));
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = ENTRY(args.device_memory_ptr = PointerTo(args.buffer));
  api.PJRT_Buffer_IncreaseExternalReferenceCount =
      ENTRY(throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                        "an array on the NPU cannot share its memory, as DLPack asks: copy it with numpy.asarray"));
}

}  // namespace jax_npu
