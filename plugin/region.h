// A part of a program that runs on the device, and the guards around it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "call.h"
#include "census.h"
#include "launcher.h"
#include "loss_scale.h"
#include "openvino.h"
#include "pace.h"
#include "shape.h"
#include "upgrades.h"

namespace jax_npu {

// While `jax.profiler` takes a trace, each call of a region holds a span of its name.
inline std::atomic<bool> tracing{false};
inline std::shared_ptr<void> (*open_span)(const std::string& name) = nullptr;

class Region : public std::enable_shared_from_this<Region>, Census<Region> {
 public:
  // The operands of a run are the model's inputs, then the conditions, then any that only the checker or a Write reads.
  struct Guards {
    std::vector<Shape> conditions;  // Booleans that the model assumes to be all true.
    // For each input, weight and result: whether one comparison covers a wide range of its magnitudes.
    std::vector<bool> wide_margins;
    std::vector<size_t> magnified;  // The results whose smallest values the host magnifies, as by a logarithm.
    bool verify;                    // Whether a call with new magnitudes is compared with the host.
  };

  enum class CheckReason {
    kNone,
    kUnchecked,
    kUnsafeInput,
    kUnsafeResult,
    kBrokenCondition,
    kDeviceError,
    kOutOfMemory,  // On the host, for a copy of an input or a weight.
    kFailedOften,
    kSlow  // The results are not in doubt, but the region should leave the device.
  };

  // One try to run the region on the device.
  struct Attempt {
    CheckReason reason = CheckReason::kNone;
    std::string error;
    float loss_scale = 1;
    size_t rows = kFirstModel;      // Says which model ran: see Launcher::Model.
    double seconds = 0;             // Of its last launch, without copies, or 0 if they are unknown.
    std::vector<float> magnitudes;  // One for each of `checked_`.
  };

  // Computes the call on the host. Returns true to accept the device's results, else overwrites them.
  using Checker = std::function<bool(Region&, const Call&, const Buffers&, const Attempt&)>;

  // Returns at once, and has the upgrade for this many rows made in the background and given to `AddModel`.
  using Ask = std::function<void(Region&, size_t rows)>;

  static std::shared_ptr<Region> Create(std::shared_ptr<Launcher> launcher, Guards guards, uint64_t flops,
                                        Checker checker);
  // Retires every region of a device that was lost, and frees its models and device copies. Calls that are under way go
  // to the checker.
  static void UnloadAll(const openvino::Core& core);
  ~Region();

  // Many threads may call this at once, without the GIL.
  void Run(Call& call, const Buffers& buffers);

  // Lets the region ask for the faster models of upgrades.h. This is called before the first call.
  void OfferUpgrades(std::vector<Mask> masks, std::map<size_t, uint64_t> waits, Ask ask);
  void AddModel(Launcher::Model model) { launcher_->Add(std::move(model)); }

  // The checker reports each comparison. One that agreed spares later calls of similar magnitudes theirs.
  void NoteComparison(const Attempt& attempt, bool agreed);
  // The lowest and the highest value of one measure that needs no comparison, and whether zero needs none.
  using Passed = std::tuple<float, float, bool>;
  std::vector<Passed> passed();
  // Takes over what `passed` gave in an earlier process. A list of another length is ignored.
  void Restore(const std::vector<Passed>& ranges);
  // The rows of each model that has passed a comparison. Any other model is compared, whatever its magnitudes.
  std::set<size_t> passed_models();
  void RestorePassedModels(std::set<size_t> rows);

  Launcher& launcher() { return *launcher_; }

  std::string name;  // The name in profiles. It is set before the first call.
  // The result checker sets this to have the program planned anew before its next call.
  std::atomic<bool> retired{false};
  std::atomic<uint64_t> accepted_calls{0};
  // Calls of the function that the region belongs to. In a loop, one of them calls the region many times.
  std::atomic<uint64_t> function_calls{0};
  Pace pace;  // The result checker tells it the host's time.

 private:
  // The values that one measure, such as a tensor's largest magnitude, had in the calls that were compared.
  struct CheckedRange {
    bool Holds(float magnitude) const;
    void Widen(float magnitude);
    float margin_above, margin_below;
    float low = 0, high = 0;
    bool zero = false;
  };

  Region(std::shared_ptr<Launcher> launcher, Guards guards, uint64_t flops, Checker checker);
  Attempt Try(Call& call, const Buffers& buffers);
  CheckReason Launch(Call& call, const Buffers& buffers, Attempt& attempt);
  Launcher::Outcome LaunchScaled(const std::shared_ptr<const Launcher::Model>& model, Call& call,
                                 const Buffers& buffers, Attempt& attempt);
  bool WasChecked(const Attempt& attempt);
  void DropIfAtFault(const Attempt& attempt);

  const std::shared_ptr<Launcher> launcher_;
  const Guards guards_;
  const uint64_t flops_;
  const Checker checker_;
  const bool has_gradients_;
  Upgrades upgrades_;
  Ask ask_;                              // It is null if the region can have no upgrade.
  std::atomic<float> gain_{kFirstGain};  // See loss_scale.h.
  std::mutex mutex_;
  // The magnitude of each input, weight and result. Then, if there are gradients, the largest of them over the gain.
  // Then the offset of each input, and the underflows of each magnified result.
  std::vector<CheckedRange> checked_;
  std::set<size_t> passed_models_;
  int passes_owed_ = 0;  // Comparisons that must pass before the ranges grow again.
};

}  // namespace jax_npu
