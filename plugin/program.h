// A compiled module. It runs as one of a few variants, each with its own weights compiled in.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "array.h"
#include "region.h"

namespace jax_npu {

using Run = std::function<Arrays(const Arrays&)>;

struct Variant {
  // For each argument, the serial number of the array that is compiled in, or 0 if the argument is free.
  std::vector<uint64_t> bound;
  std::vector<std::shared_ptr<Region>> regions;
  Run run;
  // The calls that it serves before the program is planned anew, or 0 for no limit. Ten seconds count as a call.
  uint64_t lifetime;
  uint64_t calls = 0;  // Guarded by the program's mutex.
  std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();
};

// The `run` of a program that is one region and nothing else: no XLA, no Python.
Run RunRegionDirectly(std::shared_ptr<Region> region, std::vector<size_t> operands, std::vector<Shape> results);

class Program : public std::enable_shared_from_this<Program>, Census<Program> {
 public:
  virtual ~Program() = default;

  Arrays Run(const Arrays& arguments);

  // The newest variant that may serve these arguments, or null.
  std::shared_ptr<Variant> Find(const Arrays& arguments);
  void Add(std::shared_ptr<Variant> variant, const Arrays& arguments);
  void Forget(uint64_t serial);

  // Finds or makes the variant for these arguments.
  virtual std::shared_ptr<Variant> Specialize(const Arrays& arguments) = 0;
  // The program's code, and the name of its format, which is "mlir".
  virtual std::pair<std::string, std::string> Optimized() = 0;
  virtual std::map<std::string, float> Costs() = 0;
  virtual std::map<std::string, int64_t> MemoryUse() = 0;

  std::string name;
  std::string fingerprint;
  std::vector<Shape> results;
  std::vector<std::string> result_memories;
  std::vector<bool> donated;
  // While set, every call goes through Specialize, which is learning which arguments are weights.
  std::atomic<bool> observing{true};

 private:
  bool Serves(const Variant& variant, const Arrays& arguments) const;
  void DropIf(const std::function<bool(const Variant&)>& unwanted);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Variant>> variants_;
};

}  // namespace jax_npu
