// A compiled module. It runs as one of a few variants, which differ in the weights that they were planned for.
#pragma once

#include <array>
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
#include "call.h"
#include "counters.h"
#include "region.h"

namespace jax_npu {

// Gives the results that are not arguments. It may outlast the call of Function::Run, if that is interrupted.
using Run = std::function<Arrays(const std::shared_ptr<Call>&)>;

// For some arguments, the lowest and the highest value of each of their Magnitudes.
using Ranges = std::map<size_t, std::array<std::pair<float, float>, 2>>;

// Which calls a variant serves.
struct Terms {
  // For each argument, the serial number of the one array that the variant serves, or 0 for any.
  std::vector<uint64_t> bound;
  Ranges ranges;  // The magnitudes of the resident weights that it serves.
  // The calls that it serves before the function is planned anew, or 0 for no limit. Ten seconds count as a call.
  uint64_t lifetime = 0;
  std::string digest;       // Python's name for its regions' graphs, by which a plan for other magnitudes finds it.
  bool is_stopgap = false;  // It answers on the host until a compile in the background replaces it.
};

struct Variant : Terms {
  std::vector<int> tags;  // Those that the arguments had.
  std::vector<std::shared_ptr<Region>> regions;
  Run run;
  std::atomic<uint64_t> calls{0};  // Those that have ended.
  const std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();
};

// The `run` of a function that is one region and nothing else: no XLA, no Python.
Run RunRegionDirectly(std::vector<size_t> operands, std::vector<Shape> results);

class Function : public std::enable_shared_from_this<Function>, Census<Function> {
 public:
  virtual ~Function() = default;

  Arrays Run(Arrays arguments);

  // The oldest variant that may serve these arguments, or null. Only the first has constants, which make it faster.
  std::shared_ptr<Variant> Find(const Arrays& arguments);
  // The variant with these `bound`, tags and digest, whatever its ranges, or null.
  std::shared_ptr<Variant> FindAlike(const Terms& terms, const std::vector<int>& tags);
  void Add(std::shared_ptr<Variant> variant);
  bool Has(const std::shared_ptr<Variant>& variant);
  // Puts `successor` in the place of `variant`, unless that has been dropped. A null successor leaves no variant there.
  void Replace(const std::shared_ptr<Variant>& variant, std::shared_ptr<Variant> successor);
  // Drops the variants that serve only this array.
  void Forget(uint64_t serial);

  // Finds or makes the variant for these arguments.
  virtual std::shared_ptr<Variant> Specialize(const Arrays& arguments) = 0;
  // The function's code, and the name of its format, which is "mlir".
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
