// Holding and calling Python objects from threads that do not have the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

namespace jax_npu {

namespace nb = nanobind;

// A Python reference that any thread may copy and drop. Its release is queued, as buffers often die without the GIL.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject Share(nb::object object);

// Stops other threads before Python exits. Call it from `atexit`, without the GIL.
void PrepareForExit();

// True on the main thread, which is the only one where Python handles signals.
bool IsMainThread();
// Runs the handlers of the signals that have come. Throws Interrupted if one raises.
void CheckSignals();

// The functions from here to ThrowAsError need the GIL.
void FindMainThread();
// True for KeyboardInterrupt, SystemExit and the like. They must reach the user intact, and PJRT carries only text.
bool IsInterrupt(const nb::python_error& error);
// Raises the error in the main thread, when that next runs Python code.
void RaiseLater(nb::python_error error);
void ReleaseQueuedObjects();
[[noreturn]] void ThrowAsError(nb::python_error& error);

// A thread that Python ends during finalisation stops for good where this goes out of scope. See shutdown.h.
struct UnwindingBarrier {
  ~UnwindingBarrier();
};

// Runs `body` under the GIL. A Python exception leaves it as an Error.
template <typename Body>
auto WithGil(Body body) {
  const UnwindingBarrier while_acquiring;
  nb::gil_scoped_acquire gil;
  const UnwindingBarrier before_releasing;
  ReleaseQueuedObjects();
  try {
    return body();
  } catch (nb::python_error& error) {
    ThrowAsError(error);
  }
}

// Like WithGil, for a short `body` that is safe to repeat. An interrupt is put off until `body` has succeeded.
template <typename Body>
auto WithGilToTheEnd(Body body) {
  return WithGil([&] {
    try {
      return body();
    } catch (nb::python_error& error) {
      if (!IsInterrupt(error)) throw;
      auto result = body();
      RaiseLater(std::move(error));
      return result;
    }
  });
}

}  // namespace jax_npu
