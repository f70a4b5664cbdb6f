"""A random program gives the unpadded result or a clear error, although its padding holds NaN."""

import os
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.buckets import arguments, rewriting
from varying_programs import Program

KNOWN_TO_PASS = 16  # No seed below this may be refused, or else refusing every program would pass.
FIRST = int(os.environ.get("JAX_NPU_TEST_FIRST_SEED", 0))
COUNT = int(os.environ.get("JAX_NPU_TEST_PROGRAMS", KNOWN_TO_PASS))


def poison_for(dtype):
    return np.nan if jnp.issubdtype(dtype, jnp.inexact) else 101


def poison_the_arguments(monkeypatch):
    """Returns a list that tells, for each varying argument, whether it got any padding."""
    was_padded = []

    def padded(x, shape):
        was_padded.append(shape != x.shape)
        widths = [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]
        return np.pad(x, widths, constant_values=poison_for(x.dtype))

    monkeypatch.setattr(arguments, "padded", padded)
    return was_padded


def poison_every_result(monkeypatch):
    """A rule may happen to leave harmless padding, which would hide a fault of the next."""
    write = rewriting._write

    def poisoned(op, padding, *rest):
        return [
            x
            if jnp.issubdtype(each.aval.dtype, jax.dtypes.extended) or each.aval.dtype == jax.dtypes.float0
            else padding.filled(x, shape, range(len(shape)), poison_for(each.aval.dtype))
            for x, shape, each in zip(write(op, padding, *rest), op.results, op.equation.outvars, strict=True)
        ]

    monkeypatch.setattr(rewriting, "_write", poisoned)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_program(seed, monkeypatch, record_property):
    program, r, numbers = Program(seed), random.Random(f"sizes {seed}"), np.random.default_rng(seed)
    limits = {"b": r.choice([1, 3, 4, 4]), "t": r.choice([2, 6, 7, 9, 9]), "u": r.choice([3, 5])}
    b, t, u = (r.randint(1, limit) for limit in limits.values())
    inputs = numbers.standard_normal((b, t, 2), np.float32), numbers.integers(0, 5, (u, t), np.int32)
    case = f"{program}; sizes {b, t, u} in {limits}"
    was_padded = poison_the_arguments(monkeypatch)
    if seed % 2:
        poison_every_result(monkeypatch)
    bucketed = jax_npu.bucket(program, ("b, t, _", "u, t"), {name: (limit, 12) for name, limit in limits.items()})

    with jax.default_device(jax.devices("cpu")[0]):
        try:
            expected = jax.jit(program)(*inputs)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):  # Such as for the maximum of an empty slice.
            record_property("share", ("random programs were invalid even without buckets", True))
            with pytest.raises((TypeError, ValueError, IndexError, ZeroDivisionError)):
                bucketed(*inputs)
            return
        record_property("share", ("random programs were invalid even without buckets", False))
        try:
            results, refusal = bucketed(*inputs), None
        except ValueError as error:
            results, refusal = None, str(error)

    record_property("share", ("valid programs were refused by bucket", bool(refusal)))
    if refusal:
        assert seed >= KNOWN_TO_PASS, f"{case}: {refusal}"
        print(refusal)
        assert re.match(r"bucket cannot .* at varying_programs\.py:\d+", refusal), case
        return
    record_property("share", ("bucketed programs ran with padding", was_padded[0]))
    for result, right in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        scale = np.abs(right).max(where=np.isfinite(right), initial=1)
        np.testing.assert_allclose(result, right, rtol=1e-3, atol=1e-4 * scale, err_msg=case, strict=True)
