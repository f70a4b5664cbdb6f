"""Runs an exported model as an application would, and compares it with JAX on the CPU."""

import jax
import numpy as np

import jax_npu
from jax_npu.compiler.emit.half_precision import round_to_half
from jax_npu.compiler.emit.openvino_import import ov


def run(model, *inputs, rounded=False):
    """The outputs on OpenVINO's CPU device, in f32, or `rounded` to half precision at every step."""
    if rounded:
        round_to_half(model := model.clone(), saturate=False)
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    with np.errstate(over="ignore"):
        return list(compiled([np.asarray(x) for x in jax.tree.leaves(inputs)]).to_tuple())


def on_cpu(fn, *arguments):
    results = jax.jit(fn)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    return [np.asarray(x) for x in jax.tree.leaves(results)]


def assert_equal(actual, expected, tolerance=1e-4):
    """Integers, NaN and infinities must be the same, and other floats near, as a share of their output's largest."""
    for number, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert mine.shape == theirs.shape and mine.dtype.kind == theirs.dtype.kind, f"output {number}"
        if theirs.dtype.kind == "f":
            allowed = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(mine, theirs, 0, allowed, err_msg=f"output {number}")
        else:
            np.testing.assert_array_equal(mine, theirs, err_msg=f"output {number}")


def exported_like_jax(fn, examples, *others):
    """Exports a function that closes over its weights, and requires JAX's results for each other tuple of inputs."""
    model = jax_npu.to_openvino(fn, None, *examples)
    for inputs in others:
        assert_equal(run(model, *inputs), on_cpu(fn, *inputs))
    return model
