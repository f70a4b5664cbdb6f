#include "device.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "api.h"
#include "counters.h"
#include "os.h"

PJRT_Memory* PJRT_Device::MemoryOfKind(std::string_view kind) {
  for (PJRT_Memory* memory : memories) {
    if (memory->kind == kind) return memory;
  }
  throw jax_npu::Error(PJRT_Error_Code_INVALID_ARGUMENT, "the NPU has no memory of kind " + std::string(kind));
}

namespace jax_npu {
namespace {

constexpr std::string_view kShortName = "npu:0";
constexpr std::string_view kLongName = "NpuDevice(id=0)";

// Sets every field, since libraries index them as a GPU has them. The NPU shares the machine's RAM, so that is the
// limit. Nothing is reserved ahead, so the pool is just what is in use.
void GetMemoryStats(PJRT_Device_MemoryStats_Args& args) {
  const int64_t used = memory_use.bytes, limit = PhysicalBytes();
  const int64_t peak = std::max<int64_t>(used, memory_use.peak_bytes);  // Another thread may be about to raise it.
  args.bytes_in_use = used;
  args.peak_bytes_in_use = peak, args.peak_bytes_in_use_is_set = true;
  args.num_allocs = memory_use.allocations, args.num_allocs_is_set = true;
  args.largest_alloc_size = memory_use.largest_allocation, args.largest_alloc_size_is_set = true;
  args.bytes_limit = limit, args.bytes_limit_is_set = true;
  args.bytes_reserved = 0, args.bytes_reserved_is_set = true;
  args.peak_bytes_reserved = 0, args.peak_bytes_reserved_is_set = true;
  args.bytes_reservable_limit = limit, args.bytes_reservable_limit_is_set = true;
  args.largest_free_block_bytes = std::max<int64_t>(limit - used, 0), args.largest_free_block_bytes_is_set = true;
  args.pool_bytes = used, args.pool_bytes_is_set = true;
  args.peak_pool_bytes = peak, args.peak_pool_bytes_is_set = true;
}

}  // namespace

void AddDeviceEntries(PJRT_Api& api) {
  api.PJRT_DeviceDescription_Id = ENTRY(args.id = 0);
  api.PJRT_DeviceDescription_ProcessIndex = ENTRY(args.process_index = 0);
  api.PJRT_DeviceDescription_Attributes = ENTRY(args.attributes = nullptr, args.num_attributes = 0);
  api.PJRT_DeviceDescription_Kind =
      ENTRY(Expose(args.device_description->kind, args.device_kind, args.device_kind_size));
  api.PJRT_DeviceDescription_DebugString = ENTRY(Expose(kShortName, args.debug_string, args.debug_string_size));
  api.PJRT_DeviceDescription_ToString = ENTRY(Expose(kLongName, args.to_string, args.to_string_size));

  api.PJRT_Device_GetDescription = ENTRY(args.device_description = &args.device->description);
  api.PJRT_Device_IsAddressable = ENTRY(args.is_addressable = true);
  api.PJRT_Device_LocalHardwareId = ENTRY(args.local_hardware_id = 0);
  api.PJRT_Device_AddressableMemories = ENTRY(Expose(args.device->memories, args.memories, args.num_memories));
  api.PJRT_Device_DefaultMemory = ENTRY(args.memory = &args.device->own);
  api.PJRT_Device_MemoryStats = ENTRY(GetMemoryStats(args));

  api.PJRT_Memory_Id = ENTRY(args.id = args.memory->id);
  api.PJRT_Memory_Kind = ENTRY(Expose(args.memory->kind, args.kind, args.kind_size));
  api.PJRT_Memory_Kind_Id = ENTRY(args.kind_id = args.memory->id);
  api.PJRT_Memory_DebugString = ENTRY(Expose(args.memory->kind, args.debug_string, args.debug_string_size));
  api.PJRT_Memory_ToString = ENTRY(Expose(args.memory->kind, args.to_string, args.to_string_size));
  api.PJRT_Memory_AddressableByDevices = ENTRY(Expose(args.memory->device->as_list, args.devices, args.num_devices));
}

}  // namespace jax_npu
