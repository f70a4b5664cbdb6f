"""Random models give the CPU backend's results on every call. `make differential` runs thousands of them."""

import os
from functools import cache

import jax
import numpy as np
import pytest

import jax_npu
from jax_npu.runtime.guard.comparison import relative_error
from random_models import Model
from support import counting, on_npu

FIRST, COUNT = (int(os.environ.get(f"JAX_NPU_TEST_{name}", n)) for name, n in (("FIRST_SEED", 0), ("PROGRAMS", 12)))
# For each device: the error that it may have, and the size of its own rounding.
LIMITS = {"emulator": (1e-4, 2.0**-22), "emulator-fp16": (2e-2, 2.0**-10)}


def in_f32(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def error(actual, expected):
    return relative_error(in_f32(actual), in_f32(expected), axis=0)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_model(seed, monkeypatch):
    model = Model.of(seed)
    params, inputs, on_cpu = model.params(), list(model.inputs()), jax.jit(model)
    expected = [on_cpu(*in_f32((params, x))) for x in inputs]

    @cache
    def sensitivity(call, rounding):
        """How far rounding moves the CPU's own result. Regions are compared one by one, so their errors can add up."""
        numbers, x = np.random.default_rng(0), inputs[call]
        if model.dtype == "bfloat16":  # The host's part of the program rounds to it too.
            rounding = 2.0**-8

        def moved(w, shape=None):
            return w * (
                1 + rounding * (4 if model.jumps else 1) * numbers.standard_normal(shape or w.shape, np.float32)
            )

        results = [on_cpu(jax.tree.map(moved, in_f32(params)), in_f32(x)) for _ in range(4)] + [on_cpu(params, x)]
        if model.jumps:  # Rounding an activation also makes ties between tokens, which other weights do not.
            results += [on_cpu(in_f32(params), in_f32(x) + moved(np.float32(1), x.shape) - 1) for _ in range(4)]
        return max(error(result, expected[call]) for result in results if np.isfinite(in_f32(result)).all())

    for device, (tolerance, rounding) in LIMITS.items():
        monkeypatch.setenv("JAX_NPU_DEVICE", device)
        function = jax.jit(lambda params, x: model(params, x))
        placed = jax_npu.freeze(params) if seed % 2 else on_npu(params)
        for call, x in enumerate(inputs):
            with counting() as grown:
                actual = function(placed, on_npu(x))
            case = f"{model} on {device}, call {call}: {grown}"
            if call == 0 and not model.jumps:  # An ordinary batch stays on the device.
                assert grown["device_flops"] and not grown["host_fallbacks"], case
            if np.isfinite(expected[call]).all() and (off := error(actual, expected[call])) > tolerance:
                assert off <= tolerance + 2 * sensitivity(call, rounding), case
