// The one device, and its memories. All of them are host RAM, which the NPU shares.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "pjrt_c_api.h"

struct PJRT_DeviceDescription {
  std::string kind;
};

struct PJRT_Memory {
  int id;
  std::string_view kind;
  PJRT_Device* device;
};

struct PJRT_Device {
  explicit PJRT_Device(std::string kind) : description{std::move(kind)} {}
  PJRT_Device(const PJRT_Device&) = delete;

  PJRT_Memory* MemoryOfKind(std::string_view kind);

  PJRT_DeviceDescription description;
  PJRT_Memory own{0, "device", this};
  PJRT_Memory pinned{1, "pinned_host", this};
  PJRT_Memory unpinned{2, "unpinned_host", this};
  const std::array<PJRT_Memory*, 3> memories{&own, &pinned, &unpinned};
  const std::array<PJRT_Device*, 1> as_list{this};
};
