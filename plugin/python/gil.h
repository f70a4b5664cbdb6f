// Holding and calling Python objects from threads that do not have the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

namespace jax_npu {

namespace nb = nanobind;

// May be copied and dropped anywhere: buffers are often freed without the GIL, so the release is queued.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject Share(nb::object object);

// For `atexit`. Call without the GIL.
void PrepareForExit();

// Python handles signals on this thread alone.
bool IsMainThread();
// Runs the handlers of the signals that have come. Throws Interrupted if one raises.
void CheckSignals();

// These need the GIL.
void FindMainThread();
// KeyboardInterrupt, SystemExit and the like must reach the user as they are, and PJRT can only carry a message.
bool IsInterrupt(const nb::python_error& error);
// Raises it in the main thread, when that next runs Python code.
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

// The same for a short `body` that may be repeated. An interrupt waits until it has succeeded.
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
