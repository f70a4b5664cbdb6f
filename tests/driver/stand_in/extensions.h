// The layouts of the NPU's extensions to Level Zero, which Debian's headers lack. The graph extension is version 1.8.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stand_in {

constexpr size_t kNameBytes = 256;
constexpr size_t kMostAxes = 5;
constexpr uint32_t kNativeFormat = 1, kModelFormat = 2;
constexpr uint32_t kImportedMemory = 0x20037;  // The type of an ImportDescription.

// Every description starts with its type, and may lead to another.
struct Chained {
  uint32_t type;
  const Chained* next;
};

struct ImportDescription : Chained {
  void* address;
  uint64_t size;
};

struct ArgumentUpdate : Chained {
  uint64_t command;
  uint32_t port;
  void* address;
};

struct CompilerProperties : Chained {
  uint32_t extension_version;
  uint16_t major, minor;
  uint32_t formats, newest_opset;
};

struct GraphDescription : Chained {
  uint32_t format;
  size_t size;
  const char* content;
  const char* build_flags;
};

struct GraphProperties : Chained {
  uint32_t ports;
  uint32_t initialisation_stage;  // Only in the second version of the query.
};

struct PortProperties : Chained {
  char name[kNameBytes];
  uint32_t is_output, dims[kMostAxes];
  uint32_t network_precision, network_layout, device_precision, device_layout;
  float reverse_scale;
  uint8_t zero_point;
  uint32_t rank;
  char friendly_name[kNameBytes];
  char tensor_names[32][kNameBytes];
  uint32_t tensor_name_count;
};

struct PortMetadata : Chained {
  uint32_t is_output;
  char friendly_name[kNameBytes];
  uint32_t element_type;
  uint64_t dims[8];
  uint32_t rank;
};

// Where each function is in the extension's table.
enum Slot {
  kDestroy = 1,
  kGetProperties = 2,
  kSetArgument = 4,
  kAppendExecute = 6,
  kGetCompilerProperties = 8,
  kGetPortMetadata = 9,
  kGetPortProperties = 11,
  kGetBuildLog = 15,
  kCreate = 16,
  kGetBlob = 20,
  kGetProperties2 = 21,
  kInitialize = 22,
  kSlots = 32,
};

}  // namespace stand_in
