"""Random models give the CPU backend's results on every call. `make differential` runs thousands of them."""

import os
from functools import cache, cached_property

import jax
import numpy as np
import pytest

import jax_npu
from jax_npu.runtime.guard.comparison import relative_error
from random_models import BEYOND_HALF, FACTORISATIONS, Model
from support import counting, on_npu
from yardstick import like_a_tpu

FIRST, COUNT = (int(os.environ.get(f"JAX_NPU_TEST_{name}", n)) for name, n in (("FIRST_SEED", 0), ("PROGRAMS", 4)))
# For each device: the error that it may have, and the size of its own rounding.
LIMITS = {"emulator": (1e-4, 2.0**-22), "emulator-fp16": (2e-2, 2.0**-10), "emulator-fp16-saturating": (2e-2, 2.0**-10)}
DRAWS = 16
F32_NOISE = 2.0**-21  # A few roundings to f32.
UNDETECTED = 0.005  # What a check lets pass beyond the yardstick, such as a slight underflow between two dots.


def in_f32(tree):
    return jax.tree.map(lambda x: np.asarray(x, bool if x.dtype == bool else np.float32), tree)


def error(actual, expected):
    return relative_error(in_f32(actual), in_f32(expected), axis=0)


def distance(actual, expected):
    return np.linalg.norm(np.subtract(in_f32(actual), expected, dtype=np.float64))


class OnTheCpu:
    """A model's results in f32, and how far rounding moves them."""

    def __init__(self, model):
        self.model, self.params, self.batches = model, model.params(), list(model.batches())
        self.function = jax.jit(model)
        self.expected = [np.asarray(self.function(*in_f32((self.params, batch)))) for batch in self.batches]
        self.sensitivity, self.yardstick = cache(self.sensitivity), cache(self.yardstick)

    def nearby(self, call, rounding, count):
        """Arguments in f32 that differ from the call's by about `rounding`."""
        numbers, batch = np.random.default_rng(0), in_f32(self.batches[call])

        def moved(w):
            return w * (1 + rounding * numbers.standard_normal(w.shape, np.float32))

        for draw in range(count):
            # Rounding an activation also makes ties between tokens, which other weights do not.
            ties = moved(np.ones_like(batch["x"])) - 1 if self.model.jumps and draw % 2 else 0
            yield jax.tree.map(moved, in_f32(self.params)), batch | {"x": batch["x"] + ties}

    def sensitivity(self, call, rounding):
        """How far rounding moves the CPU's own result. Regions are compared one by one, so their errors can add up."""
        if self.model.dtype == "bfloat16":  # The host's part of the program rounds to it too.
            rounding = 2.0**-8
        arguments = [
            *self.nearby(call, rounding * (4 if self.model.jumps else 1), 8),
            (self.params, self.batches[call]),
        ]
        results = (self.function(*each) for each in arguments)
        return max(error(result, self.expected[call]) for result in results if np.isfinite(in_f32(result)).all())

    @cached_property
    def tpu(self):
        return like_a_tpu(self.model, self.params, self.batches[0])

    def yardstick(self, call):
        """How far a TPU is from f32.

        One draw of its error may be small by luck, above all for a sum. So this is the largest over nearby arguments.
        """
        errors = [distance(self.tpu(self.params, self.batches[call])[0], self.expected[call])]
        for params, batch in self.nearby(call, 2.0**-7, DRAWS):
            given = jax.tree.map(
                lambda new, old: new.astype(old.dtype), (params, batch), (self.params, self.batches[0])
            )
            errors.append(distance(self.tpu(*given)[0], self.function(*in_f32(given))))
        return np.nanmax(errors)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_model(seed, monkeypatch, caplog, record_property):
    model = Model.of(seed)
    cpu = OnTheCpu(model)
    for device, (tolerance, rounding) in LIMITS.items():
        monkeypatch.setenv("JAX_NPU_DEVICE", device)
        function = jax.jit(lambda params, batch: model(params, batch))
        placed = jax_npu.freeze(cpu.params) if seed % 2 else on_npu(cpu.params)
        for call, (batch, expected) in enumerate(zip(cpu.batches, cpu.expected, strict=True)):
            with counting() as grown:
                actual = function(placed, on_npu(batch))
            case, fell_back = f"{model} on {device}, call {call}: {grown}", bool(grown["host_fallbacks"])
            calls, is_ordinary = (
                f"{'later' if call else 'first'} calls on {device}",
                not call and model.ending not in BEYOND_HALF,
            )
            record_property("share", (f"{calls} fell back", fell_back))
            if is_ordinary and not model.jumps:
                assert grown["device_flops"] and not fell_back, case
            if not np.isfinite(expected).all():
                continue
            has_only_the_yardstick = device != "emulator" and model.ending in FACTORISATIONS
            if not has_only_the_yardstick and (off := error(actual, expected)) > tolerance:
                assert off <= tolerance + 2 * cpu.sensitivity(call, rounding), case
            if fell_back:
                assert "the host answered" in caplog.text, case
            elif device != "emulator":
                ours, theirs = (x / np.linalg.norm(expected) for x in (distance(actual, expected), cpu.yardstick(call)))
                record_property(
                    "share", (f"{calls} were further off than a TPU, untold", bool(ours > theirs + F32_NOISE))
                )
                # In bf16 the host's part rounds as much as a TPU, so either may be a little further off.
                is_strict = is_ordinary and model.dtype == "float32"
                assert not ours > theirs + (F32_NOISE if is_strict else UNDETECTED), (
                    f"{ours:.1e} against {theirs:.1e}: {case}"
                )
