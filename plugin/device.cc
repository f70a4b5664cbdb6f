#include "device.h"

#include <string>
#include <string_view>

#include "api.h"

PJRT_Memory* PJRT_Device::MemoryOfKind(std::string_view kind) {
  for (PJRT_Memory* memory : memories) {
    if (memory->kind == kind) return memory;
  }
  throw jax_npu::Error(PJRT_Error_Code_INVALID_ARGUMENT, "the NPU has no memory of kind " + std::string(kind));
}

namespace jax_npu {

constexpr std::string_view kShortName = "npu:0";
constexpr std::string_view kLongName = "NpuDevice(id=0)";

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

  api.PJRT_Memory_Id = ENTRY(args.id = args.memory->id);
  api.PJRT_Memory_Kind = ENTRY(Expose(args.memory->kind, args.kind, args.kind_size));
  api.PJRT_Memory_Kind_Id = ENTRY(args.kind_id = args.memory->id);
  api.PJRT_Memory_DebugString = ENTRY(Expose(args.memory->kind, args.debug_string, args.debug_string_size));
  api.PJRT_Memory_ToString = ENTRY(Expose(args.memory->kind, args.to_string, args.to_string_size));
  api.PJRT_Memory_AddressableByDevices = ENTRY(Expose(args.memory->device->as_list, args.devices, args.num_devices));
}

}  // namespace jax_npu
