// The core of Level Zero, as far as OpenVINO's NPU plugin uses it: one device, its memory, and queues that run at once.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>

#include "extensions.h"
#include "state.h"

namespace stand_in {
namespace {

constexpr size_t kPage = 4096;
constexpr uint32_t kQueueOptions = 2;  // The type of the description that asks for a queue with NPU_TURBO.

struct Block {
  size_t size;
  uint64_t id;
  bool is_imported;
};

struct Platform {
  uint32_t pci_id, tiles;
};

// The plugin calls the driver during exit, so none of this is ever destroyed.
std::mutex& mutex = *new std::mutex;
std::map<std::string, long>& counters = *new std::map<std::string, long>;
std::map<const char*, Block>& blocks = *new std::map<const char*, Block>;
int the_driver, the_device;

// Call it with the mutex held.
const std::pair<const char* const, Block>* BlockAt(const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  const auto& block = *--after;
  return address < block.first + block.second.size ? &block : nullptr;
}

bool HasExtensions() { return Setting("EXTENSIONS", "1") == "1"; }

template <typename Handle, typename Object>
ze_result_t Give(Handle* handle, Object* object) {
  *handle = reinterpret_cast<Handle>(object);
  return ZE_RESULT_SUCCESS;
}

template <typename Object, typename Handle>
Object& As(Handle handle) {
  return *reinterpret_cast<Object*>(handle);
}

template <typename Object, typename Handle>
ze_result_t Destroy(Handle handle) {
  delete reinterpret_cast<Object*>(handle);
  return ZE_RESULT_SUCCESS;
}

struct Queue {
  Context& context;
};

[[gnu::destructor]] void Report() {
  if (Setting("REPORT").empty() || !Count("launches", 0)) return;
  std::fprintf(stderr, "The stand-in driver counted %ld launches.\n", Count("launches", 0));
}

}  // namespace

long Count(const std::string& name, long change) {
  std::lock_guard lock(mutex);
  return counters[name] += change;
}

bool IsKnown(const void* address, size_t size) {
  std::lock_guard lock(mutex);
  const auto* block = BlockAt(address);
  return block && static_cast<const char*>(address) + size <= block->first + block->second.size;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

long stand_in_count(const char* name) { return Count(name, 0); }
ze_result_t stand_in_unsupported() { return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE; }

ze_result_t zeInit(ze_init_flags_t) { return ZE_RESULT_SUCCESS; }

ze_result_t zeDriverGet(uint32_t* count, ze_driver_handle_t* drivers) {
  *count = 1;
  return drivers ? Give(drivers, &the_driver) : ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetApiVersion(ze_driver_handle_t, ze_api_version_t* version) {
  *version = ZE_API_VERSION_CURRENT;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetProperties(ze_driver_handle_t, ze_driver_properties_t* properties) {
  properties->uuid = {{0x01, 0x7d, 0xe9, 0x31, 0x6b, 0x4d, 0x4f, 0xd4, 0xaa, 0x9b, 0x5b, 0xed, 0x77, 0xfc, 0x8e, 0x89}};
  properties->driverVersion = 1770000000;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t, uint32_t* count,
                                           ze_driver_extension_properties_t* properties) {
  constexpr ze_driver_extension_properties_t kExtensions[] = {
      {"ZE_extension_graph", ZE_MAKE_VERSION(1, 8)},
      {"ZE_extension_profiling_data", ZE_MAKE_VERSION(1, 0)},
      // The rest are optional.
      {"ZE_extension_command_queue_npu", ZE_MAKE_VERSION(1, 1)},
      {"ZE_experimental_mutable_command_list", ZE_MAKE_VERSION(1, 1)},
      {"ZE_extension_external_memmap_sysmem", ZE_MAKE_VERSION(1, 0)},
  };
  *count = HasExtensions() ? std::size(kExtensions) : 2;
  if (properties) std::copy_n(kExtensions, *count, properties);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetExtensionFunctionAddress(ze_driver_handle_t, const char* name, void** table) {
  static void* empty[kSlots] = {};
  return Give(table, std::strstr(name, "ZE_extension_graph") ? GraphExtension() : empty);
}

ze_result_t zeDeviceGet(ze_driver_handle_t, uint32_t* count, ze_device_handle_t* devices) {
  *count = 1;
  return devices ? Give(devices, &the_device) : ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetStatus(ze_device_handle_t) {
  return Plays("lost") ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetProperties(ze_device_handle_t, ze_device_properties_t* properties) {
  const std::map<std::string, Platform> platforms = {{"3720", {0x7d1d, 2}},
                                                     {"4000", {0x643e, 6}},
                                                     {"5010", {0xb03e, 3}},
                                                     {"5020", {0xfd3e, 1}},
                                                     {"6010", {0xd71d, 4}}};
  const Platform platform = platforms.at(Setting("PLATFORM", "4000"));
  properties->type = ZE_DEVICE_TYPE_VPU;
  properties->vendorId = 0x8086;
  properties->deviceId = platform.pci_id;
  properties->numSlices = Setting("TILES").empty() ? platform.tiles : std::stoi(Setting("TILES"));
  std::strcpy(properties->name, "Stand-in NPU");
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t, uint32_t* count,
                                                   ze_command_queue_group_properties_t* properties) {
  *count = 1;
  if (properties) properties->flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextCreate(ze_driver_handle_t, const ze_context_desc_t*, ze_context_handle_t* context) {
  if (Plays("lost")) return ZE_RESULT_ERROR_DEVICE_LOST;
  Count("contexts");
  return Give(context, new Context);
}

// The context is kept, since the plugin may destroy a lost one before the queues that refer to it.
ze_result_t zeContextDestroy(ze_context_handle_t context) {
  As<Context>(context).has_faulted = true;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocHost(ze_context_handle_t, const ze_host_mem_alloc_desc_t* description, size_t size, size_t,
                           void** address) {
  const auto* import = static_cast<const ImportDescription*>(description->pNext);
  if (import) {
    const bool is_in_pages = reinterpret_cast<uintptr_t>(import->address) % kPage == 0 && import->size % kPage == 0;
    if (import->type != kImportedMemory || !is_in_pages || Setting("PLATFORM") == "3720") {
      return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    }
    Count("imports");
  }
  if (Plays("out of memory")) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  *address = import ? import->address : std::aligned_alloc(kPage, (size + kPage - 1) / kPage * kPage);
  const uint64_t id = Count("allocations ever");
  Count("allocations");
  Count("bytes", size);
  std::lock_guard lock(mutex);
  blocks[static_cast<char*>(*address)] = {size, id, import != nullptr};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemFree(ze_context_handle_t, void* address) {
  std::unique_lock lock(mutex);
  const auto block = blocks.extract(static_cast<char*>(address));
  lock.unlock();
  if (!block) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  if (!block.mapped().is_imported) std::free(address);
  Count("allocations", -1);
  Count("bytes", -static_cast<long>(block.mapped().size));
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemGetAllocProperties(ze_context_handle_t, const void* address,
                                    ze_memory_allocation_properties_t* properties, ze_device_handle_t*) {
  std::lock_guard lock(mutex);
  const auto* block = BlockAt(address);
  properties->type = block ? ZE_MEMORY_TYPE_HOST : ZE_MEMORY_TYPE_UNKNOWN;
  properties->id = block ? block->second.id : 0;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t,
                                 const ze_command_queue_desc_t* description, ze_command_queue_handle_t* queue) {
  if (Count("queues") > std::stol(Setting("QUEUES", "127"))) {
    Count("queues", -1);
    return ZE_RESULT_ERROR_UNKNOWN;
  }
  for (auto* more = static_cast<const Chained*>(description->pNext); more; more = more->next) {
    if (more->type == kQueueOptions) Count("queues with options");
  }
  return Give(queue, new Queue{As<Context>(context)});
}

ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t queue) {
  Count("queues", -1);
  return Destroy<Queue>(queue);
}

ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue, uint32_t count,
                                              ze_command_list_handle_t* lists, ze_fence_handle_t fence) {
  Context& context = As<Queue>(queue).context;
  if (Plays("lost") || context.has_faulted) {
    context.has_faulted = true;
    return ZE_RESULT_ERROR_DEVICE_LOST;
  }
  ze_result_t& outcome = As<ze_result_t>(fence);
  if (Plays("job hangs")) {  // The kernel ends such a job after a while.
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    context.has_faulted = true;
    outcome = ZE_RESULT_ERROR_UNKNOWN;
  }
  for (uint32_t i = 0; i < count; ++i) {
    for (const Command& command : As<CommandList>(lists[i])) outcome = outcome ? outcome : Execute(command);
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListCreate(ze_context_handle_t, ze_device_handle_t, const ze_command_list_desc_t*,
                                ze_command_list_handle_t* list) {
  return Give(list, new CommandList);
}

ze_result_t zeCommandListClose(ze_command_list_handle_t) { return ZE_RESULT_SUCCESS; }
ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) { return Destroy<CommandList>(list); }

ze_result_t zeCommandListReset(ze_command_list_handle_t list) {
  As<CommandList>(list).clear();
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListGetNextCommandIdExp(ze_command_list_handle_t list, const void*, uint64_t* id) {
  *id = As<CommandList>(list).size();
  return HasExtensions() ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
}

ze_result_t zeCommandListUpdateMutableCommandsExp(ze_command_list_handle_t list, const Chained* updates) {
  for (const Chained* each = updates->next; each; each = each->next) {
    const auto& update = static_cast<const ArgumentUpdate&>(*each);
    As<CommandList>(list).at(update.command).arguments.at(update.port) = update.address;
  }
  return ZE_RESULT_SUCCESS;
}

// A fence holds the outcome of the job that it was given to.
ze_result_t zeFenceCreate(ze_command_queue_handle_t, const ze_fence_desc_t*, ze_fence_handle_t* fence) {
  return Give(fence, new ze_result_t{ZE_RESULT_SUCCESS});
}

ze_result_t zeFenceHostSynchronize(ze_fence_handle_t fence, uint64_t) { return As<ze_result_t>(fence); }
ze_result_t zeFenceReset(ze_fence_handle_t fence) { return As<ze_result_t>(fence) = ZE_RESULT_SUCCESS; }
ze_result_t zeFenceDestroy(ze_fence_handle_t fence) { return Destroy<ze_result_t>(fence); }

}  // extern "C"
