// Holding and calling Python objects from threads that do not have the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace jax_npu {

namespace nb = nanobind;

// May be copied and dropped anywhere: buffers are often freed without the GIL, so the release is queued.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject Share(nb::object object);

// These need the GIL.
void ReleaseQueuedObjects();
[[noreturn]] void ThrowAsError(nb::python_error& error);

// Runs `body` under the GIL. A Python exception leaves it as an Error.
template <typename Body>
auto WithGil(Body body) {
  nb::gil_scoped_acquire gil;
  ReleaseQueuedObjects();
  try {
    return body();
  } catch (nb::python_error& error) {
    ThrowAsError(error);
  }
}

}  // namespace jax_npu
