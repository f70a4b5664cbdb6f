// What the parts of the stand-in driver share. tests/driver/stand_in/__init__.py lists its settings and counters.
#pragma once

#include <level_zero/ze_api.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

// Settings are read on every use, so that a test can start and end a fault.
inline std::string Setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(("STAND_IN_" + std::string(name)).c_str());
  return value ? value : otherwise;
}
inline bool Plays(const char* fault) { return Setting("FAULT") == fault; }

// Adds to a counter, and returns its new value.
long Count(const std::string& name, long change = 1);

struct Context {
  std::atomic<bool> has_faulted{false};  // As in the kernel's driver, it then takes no more jobs.
};

// Whether the driver allocated or imported all of these bytes.
bool IsKnown(const void* address, size_t size);

struct Graph;
struct Command {
  Graph* graph;
  std::vector<void*> arguments;
};
using CommandList = std::vector<Command>;

// A model's XML, with the fault that STAND_IN_WRONG_OP asks for.
std::string WithWrongOps(std::string xml);

ze_result_t Execute(const Command& command);
void* GraphExtension();

}  // namespace stand_in
