#include "client.h"

#include <string>
#include <string_view>

#include "api.h"

namespace jax_npu {
namespace {

constexpr std::string_view kPlatform = "npu";

// JAX serialises modules for this StableHLO version. It is jaxlib's own, since we read them with jaxlib.
void GetAttributes(PJRT_Plugin_Attributes_Args& args) {
  static const PJRT_NamedValue attribute = [] {
    PJRT_NamedValue value{};
    value.struct_size = PJRT_NamedValue_STRUCT_SIZE;
    value.type = PJRT_NamedValue_kInt64List;
    Expose(std::string_view("stablehlo_current_version"), value.name, value.name_size);
    Expose(TheFrontend().stablehlo_version, value.int64_array_value, value.value_size);
    return value;
  }();
  args.attributes = &attribute;
  args.num_attributes = 1;
}

PJRT_Device* Lookup(PJRT_Client* client, int id) {
  if (id != 0) throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "there is no NPU with id " + std::to_string(id));
  return &client->device;
}

void AssignDevices(PJRT_Client_DefaultDeviceAssignment_Args& args) {
  if (args.num_replicas * args.num_partitions != 1) {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "jax-npu has one device, and this program is for several");
  }
  args.default_assignment[0] = 0;
}

}  // namespace

Frontend& TheFrontend() {
  static auto& frontend = *new Frontend();  // Never destroyed: threads may outlive static destructors.
  return frontend;
}

void AddClientEntries(PJRT_Api& api) {
  api.PJRT_Plugin_Initialize = ENTRY();
  api.PJRT_Plugin_Attributes = ENTRY(GetAttributes(args));

  api.PJRT_Client_Create = ENTRY(args.client = new PJRT_Client{PJRT_Device(TheFrontend().device_kind)});
  api.PJRT_Client_Destroy = ENTRY(delete args.client);
  api.PJRT_Client_PlatformName = ENTRY(Expose(kPlatform, args.platform_name, args.platform_name_size));
  api.PJRT_Client_PlatformVersion =
      ENTRY(Expose(TheFrontend().version, args.platform_version, args.platform_version_size));
  api.PJRT_Client_ProcessIndex = ENTRY(args.process_index = 0);
  api.PJRT_Client_Devices = ENTRY(Expose(args.client->device.as_list, args.devices, args.num_devices));
  api.PJRT_Client_AddressableDevices =
      ENTRY(Expose(args.client->device.as_list, args.addressable_devices, args.num_addressable_devices));
  api.PJRT_Client_AddressableMemories =
      ENTRY(Expose(args.client->device.memories, args.addressable_memories, args.num_addressable_memories));
  api.PJRT_Client_LookupDevice = ENTRY(args.device = Lookup(args.client, args.id));
  api.PJRT_Client_LookupAddressableDevice =
      ENTRY(args.addressable_device = Lookup(args.client, args.local_hardware_id));
  api.PJRT_Client_DefaultDeviceAssignment = ENTRY(AssignDevices(args));
  api.PJRT_Client_UpdateGlobalProcessInfo = ENTRY();

  // An execute context passes data to FFI calls. None is needed, since ours run in the host program, which has its own.
  api.PJRT_ExecuteContext_Create = ENTRY(args.context = nullptr);
  api.PJRT_ExecuteContext_Destroy = ENTRY();
}

}  // namespace jax_npu
