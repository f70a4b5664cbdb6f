// The Python module `jax_npu._plugin`. jax_npu/_plugin.pyi describes it.
#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "../function.h"
#include "gil.h"

namespace jax_npu {

// Python's handle on an array. It is weak, so that holding it never keeps weights, or their variant, alive.
struct ArrayHandle {
  explicit ArrayHandle(const std::shared_ptr<Array>& array) : weak(array) {}
  std::shared_ptr<Array> Lock() const;
  std::weak_ptr<Array> weak;
};

void BindArrays(nb::module_& module);
void BindRegions(nb::module_& module);
void BindFunctions(nb::module_& module);

// A Variant's `run` that calls a jax_bridge.host.HostExecutable with the arguments numbered in `kept`.
// If the executable takes one more argument, that is the call's token.
Run RunOnHost(nb::object executable, std::vector<size_t> kept, std::vector<Shape> results);

// Wraps a runtime.execution.function.Function.
std::shared_ptr<Function> WrapFunction(nb::object function);

}  // namespace jax_npu
