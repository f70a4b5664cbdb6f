"""Runs one of the harnesses that the JAX wheel ships on both backends."""

import zlib

import jax
import numpy as np
import pytest

from support import assert_close, counting

# A region sums in another order. Relative to the largest result: a last place of the 16-bit types, 80 of f32.
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}


def all_harnesses():
    from jax._src.internal_test_util import test_harnesses  # Takes seconds.

    return test_harnesses.all_harnesses


def _run(harness, args, platform):
    device = jax.devices(platform)[0]
    with jax.default_device(device):
        results = jax.tree.leaves(jax.jit(harness.dyn_fun)(*jax.device_put(args, device)))
    assert all(result.devices() == {device} for result in results)
    is_key = [jax.dtypes.issubdtype(result.dtype, jax.dtypes.prng_key) for result in results]
    return [np.asarray(jax.random.key_data(x) if key else x) for x, key in zip(results, is_key, strict=True)]


def assert_agrees(harness):
    """Bit for bit, unless a region took part."""
    args = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(harness.fullname.encode())))
    try:
        expected = _run(harness, args, "cpu")
    except Exception as error:
        pytest.skip(f"the CPU backend cannot run it: {error}")
    with counting() as grown:
        actual = _run(harness, args, "npu")
    for got, wanted in zip(actual, expected, strict=True):
        if grown["device_flops"] and wanted.dtype.name in TOLERANCES:
            assert_close(got, wanted, TOLERANCES[wanted.dtype.name])
        elif (got.dtype, got.shape, got.tobytes()) != (wanted.dtype, wanted.shape, wanted.tobytes()):
            pytest.fail(f"{got!r} differs from {wanted!r}")
