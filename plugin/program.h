// A compiled module. It runs as one of a few variants, which differ in the weights that they were planned for.
#pragma once

#include <array>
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
#include "call.h"
#include "counters.h"
#include "region.h"

namespace jax_npu {

// Gives the results that are not arguments. It may outlast the call of Program::Run, if that is interrupted.
using Run = std::function<Arrays(const std::shared_ptr<Call>&)>;

// For some arguments, the lowest and the highest value of each of their Magnitudes.
using Ranges = std::map<size_t, std::array<std::pair<float, float>, 2>>;

// Which calls a variant serves.
struct Terms {
  // For each argument, the serial number of the one array that the variant serves, or 0 for any.
  std::vector<uint64_t> bound;
  Ranges ranges;  // The magnitudes of the resident weights that it serves.
  // The calls that it serves before the program is planned anew, or 0 for no limit. Ten seconds count as a call.
  uint64_t lifetime;
  std::string digest;  // Python's name for its regions' graphs, by which a plan for other magnitudes finds it.
};

struct Variant : Terms {
  std::vector<int> tags;  // Those that the arguments had.
  std::vector<std::shared_ptr<Region>> regions;
  Run run;
  uint64_t calls = 0;  // Guarded by the program's mutex.
  std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();
};

// The `run` of a program that is one region and nothing else: no XLA, no Python.
Run RunRegionDirectly(std::vector<size_t> operands, std::vector<Shape> results);

class Program : public std::enable_shared_from_this<Program>, Census<Program> {
 public:
  virtual ~Program() = default;

  Arrays Run(Arrays arguments);

  // The oldest variant that may serve these arguments, or null. Only the first has constants, which make it faster.
  std::shared_ptr<Variant> Find(const Arrays& arguments);
  void Add(std::shared_ptr<Variant> variant, const Arrays& arguments);
  // Copies a variant that serves these arguments but for their magnitudes, and has this `bound` and digest. Or null.
  std::shared_ptr<Variant> CopyOf(const std::vector<uint64_t>& bound, const std::string& digest,
                                  const Arrays& arguments);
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
  std::vector<bool> written;   // The donated arguments whose memory the host program may overwrite.
  std::vector<int> forwarded;  // For each result, the argument that it is, or -1.
  Times* times = nullptr;

 private:
  void DropIf(const std::function<bool(const Variant&)>& unwanted);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Variant>> variants_;
};

}  // namespace jax_npu
