// A part of a program that runs on the device, and the guards around it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "census.h"
#include "openvino.h"
#include "shape.h"

namespace jax_npu {

struct Counters {
  std::atomic<uint64_t> region_calls{0}, host_fallbacks{0}, host_checks{0}, device_flops{0};
};
inline Counters counters;

// While `jax.profiler` takes a trace, each call of a region holds a span of its name.
inline std::atomic<bool> tracing{false};
inline std::shared_ptr<void> (*open_span)(const std::string& name) = nullptr;

class Region : public std::enable_shared_from_this<Region>, Census<Region> {
 public:
  struct Signature {
    // The operands of a call are the model's inputs, then the conditions, then any that only the checker reads.
    std::vector<Shape> inputs;
    std::vector<Shape> conditions;  // Booleans that the model assumes to be all true.
    std::vector<Shape> results;     // Outputs of the model beyond these are float32 scalars that must be finite.
    // For each input and then each result: whether one comparison covers a wide range of its magnitudes.
    std::vector<bool> wide_margins;
    uint64_t flops;
    float limit;  // Magnitudes from here up are not safe on the device.
    bool verify;  // Whether a call with new magnitudes is compared with the host.
  };

  struct Call {
    std::vector<void*> operands, results;
  };

  enum class CheckReason { kNone, kUnchecked, kUnsafeInput, kUnsafeResult, kBrokenCondition, kDeviceError };

  // Computes the call on the host. Returns true to accept the device's results, else overwrites them.
  using Checker = std::function<bool(Region&, const Call&, CheckReason, const std::string& error)>;

  static std::shared_ptr<Region> Create(openvino::CompiledModel model, Signature signature, Checker checker);
  // Finds a region by its id, which is how the host program names it.
  static std::shared_ptr<Region> WithId(int64_t id);
  // Retires every region of a device that was lost, and frees its model. Calls that are under way go to the checker.
  static void UnloadAll(const openvino::Core& core);
  ~Region();

  // Many threads may call this at once, without the GIL.
  void Run(const Call& call);

  const int64_t id;
  std::string name;  // The name in profiles. It is set before the first call.
  // The result checker sets this to have the program planned anew before its next call.
  std::atomic<bool> retired{false};
  std::atomic<uint64_t> accepted_calls{0};
  // Calls of the function that the region belongs to. In a loop, one of them calls the region many times.
  std::atomic<uint64_t> function_calls{0};

 private:
  // The values that one measure, such as a tensor's largest magnitude, had in the calls that were compared.
  struct CheckedRange {
    bool Holds(float magnitude) const;
    void Widen(float magnitude);
    float margin_above, margin_below;
    float low = 0, high = 0;
    bool zero = false;
  };

  Region(openvino::CompiledModel model, Signature signature, Checker checker);
  CheckReason Launch(const Call& call, std::vector<float>& magnitudes);
  CheckReason LaunchOn(const openvino::Request& request, const Call& call, std::vector<float>& magnitudes) const;
  bool WasChecked(const std::vector<float>& magnitudes);
  void NoteComparison(const std::vector<float>& magnitudes, bool agreed);

  const Signature signature_;
  const Checker checker_;
  std::mutex mutex_;
  std::shared_ptr<const openvino::CompiledModel> model_;  // Null once it is unloaded.
  std::vector<openvino::Request> idle_requests_;
  std::vector<CheckedRange> checked_;  // The magnitude of each input and result, then the offset of each input.
  int passes_owed_ = 0;                // Comparisons that must pass before the ranges grow again.
};

// For tests: the launch that is `launches` from now fails as a device would.
void InjectDeviceError(int launches);

}  // namespace jax_npu
