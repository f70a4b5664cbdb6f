// Gets a region's values onto the device with as few copies as it can, runs its model, and copies the results back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "array.h"
#include "call.h"
#include "device_copy.h"
#include "layout.h"
#include "lender.h"
#include "openvino.h"
#include "shape.h"

namespace jax_npu {

// A port whose value is an operand. jax_npu/runtime/bundle.py fills these in.
struct Input {
  // The rows along `axis` that the program replaces. The operand numbered `rows` lists `count` of them, as int32.
  struct Write {
    size_t axis, rows, count;
  };

  Shape shape;
  int argument;       // The function's argument that is its value, or its first value in a loop; or -1.
  bool is_invariant;  // Whether it is the same in every trip of a loop.
  int state;          // Its key in Call::states if it has a device copy that is patched, or else -1.
  int result;         // The function's result that is its last value, or -1.
  std::vector<Write> writes;
  std::vector<size_t> order;  // The order in which its device copy has its axes.
  int restart;  // The operand, an int32, that is 1 if an inner loop starts from a new value in this trip; or -1.
};

// A port whose value is a device copy of an argument, or of what several arguments decide.
struct Weight {
  Shape shape;                    // Of the values that `Arrange` gives.
  std::vector<size_t> arguments;  // The copy belongs to the first, and is freed with any.
  std::string layout;             // See Layout::Named.
  PJRT_Buffer_Type port;          // The type of its port.
};

// Gives the values of the weight with this number, in its layout, from its arrays.
using Arrange = std::function<Bytes(size_t weight, const Arrays& arrays)>;

class Launcher : public std::enable_shared_from_this<Launcher> {
 public:
  struct Ports {
    std::vector<Input> inputs;
    std::vector<Weight> weights;  // The model takes these after the inputs.
    std::vector<Shape> results;   // Outputs of the model beyond these are scalars that must be below the limit.
    // For each input and result, whether it crosses times the loss scale: the seeds and gradients of a backward pass.
    std::vector<bool> seeds, gradients;
    std::vector<float> units;  // Each result is its output times its unit.
    // Whether the first model is a chain. Its pieces keep the ports' addresses, so no value is used in place.
    bool is_chain;
    PJRT_Buffer_Type real;  // The type of the floating-point inputs and results.
    float floor, limit;     // A magnitude is safe if it is 0, or from the floor to below the limit.
  };

  // The region's first model, or one of its upgrades.
  struct Model {
    openvino::CompiledModel compiled;
    size_t rows;                // It serves the launches that use at most this many rows of the KV caches.
    std::vector<size_t> takes;  // Each input port's index among the region's inputs and weights. Some may be unused.
  };

  enum class Outcome { kDone, kUnsafeInput, kUnsafeResult };

  Launcher(openvino::CompiledModel model, Ports ports, Arrange arrange);

  void Add(Model model);
  void Drop(size_t rows);
  // The model with the fewest rows that has at least this many. Throws if the device was lost.
  std::shared_ptr<const Model> ModelFor(size_t rows);
  // Appends the largest magnitude that each input, weight and result has on the device to `magnitudes`. Throws if the
  // device fails.
  Outcome Launch(const std::shared_ptr<const Model>& model, Call& call, const Buffers& buffers, float loss_scale,
                 std::vector<float>& magnitudes);
  // For each weight, the device copy that a call with these arguments would read, or null if there is none yet.
  std::vector<std::shared_ptr<DeviceCopy>> CopiesOfWeights(const Arrays& arguments);
  // Drops the requests that read the device copy with this serial number.
  void Forget(uint64_t copy);
  // Frees the models if they were loaded in this core, and says whether they were.
  bool Unload(const openvino::Core& core);

  const Ports ports;

 private:
  using Copies = std::vector<std::shared_ptr<DeviceCopy>>;  // One for each input port, or null if it has none.

  // An infer request, and what its ports hold. It reads the same device copies for all its life, because some drivers
  // copy a tensor in every call if it was set after the first.
  struct Slot {
    struct Staged {
      uint64_t serial = 0;  // Of the array or the call whose value the port has, or 0.
      float largest = 0;
    };

    std::shared_ptr<const Model> model;
    openvino::Request request;
    std::vector<int> places;       // For each input and weight, its port in the model, or -1.
    std::vector<uint64_t> copies;  // Their serial numbers, or 0.
    std::vector<Staged> staged;
  };

  bool IsSafe(float magnitude) const;
  PJRT_Buffer_Type PortType(const Shape& shape) const;
  bool IsInPlace(const Shape& shape) const;
  bool IsWrittenInPlace(size_t result) const;
  void AddStates(const openvino::CompiledModel& model, Call& call, const Buffers& buffers, Copies& copies) const;
  void AddWeights(const openvino::CompiledModel& model, const Call& call, Copies& copies);
  Slot SlotFor(const std::shared_ptr<const Model>& model, const Copies& copies);
  bool StageIn(Slot& slot, const Copies& copies, const Call& call, const Buffers& buffers, float loss_scale,
               std::vector<float>& magnitudes) const;
  bool StageOut(const openvino::Request& request, const Buffers& buffers, float loss_scale,
                std::vector<float>& magnitudes) const;

  const Arrange arrange_;
  const bool has_driver_;
  std::vector<std::optional<Layout>> layouts_;  // For each weight.
  Lender lender_;
  std::mutex mutex_;
  std::map<size_t, std::shared_ptr<const Model>> models_;  // By their rows. Empty once they are unloaded.
  std::vector<Slot> idle_;                                 // The one used last is at the end.
};

// For tests: the launch that is `launches` from now fails as a device would.
void InjectDeviceError(int launches);

}  // namespace jax_npu
