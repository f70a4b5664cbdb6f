"""What the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from collections import Counter
from unittest import mock

import jax
import numpy as np
from jax.experimental.compute_on import compute_on

import jax_npu

# Half-precision hardware is held to the promise in docs/precision.md.
TOLERANCE = 2e-2 if os.environ.get("JAX_NPU_DEVICE") == "npu" else 1e-4
PORT_BYTES = 2 if os.environ.get("JAX_NPU_DEVICE") == "npu" else 4  # For each float.
WHOLE_MODELS = bool(os.environ.get("JAX_NPU_TEST_WHOLE_MODELS"))  # `make test-models` sets it.


def normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)


def with_few_words(embedding, ids):
    """A real embedding cut to its first rows and those of `ids`, and the ids in it. It is most of a small model."""
    kept = np.union1d(np.arange(len(embedding["weight"]) if WHOLE_MODELS else 4096), ids)
    return {"weight": embedding["weight"][kept]}, np.searchsorted(kept, ids).astype(np.int32)


def into_a_dot(y):
    """Gives `y` by way of one more dot, so that the device computes it. A NaN or an infinity spreads over its row."""
    return y @ jax.numpy.eye(y.shape[-1], dtype=y.dtype)


def on_the_host(function):
    """Asks for the function to be computed on the host."""
    spaces = {"out_memory_spaces": jax.memory.Space.Device} if jax.__version_info__ >= (0, 12) else {}
    return compute_on(compute_type="device_host", **spaces)(function)


def on_npu(tree):
    return jax.device_put(tree, jax.devices("npu")[0])


def on_cpu(function, *args):
    return jax.jit(function)(*jax.device_put(args, jax.devices("cpu")[0]))


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Floats agree relative to the largest in their array, NaN and infinity included. The rest is exact."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if jax.numpy.issubdtype(wanted.dtype, np.floating):
            got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(got, wanted)


@contextlib.contextmanager
def counting():
    """Gives a dict that, afterwards, holds how much each of `stats()` grew."""
    before, grown = jax_npu.stats(), {}
    yield grown
    grown.update({name: count - before[name] for name, count in jax_npu.stats().items()})


def check(function, *args, regions=1, host_ops=None, tolerance=TOLERANCE, fallbacks=0):
    """Asserts placement, then values. Returns how many nodes of each kind the regions have."""
    placed = on_npu(args)
    with mock.patch.dict(os.environ, JAX_NPU_DEBUG="0"):  # The call below plans again, and verifies each pass.
        report = jax_npu.explain(function, *placed)
    plan = report.to_dict()
    assert len(plan["regions"]) == regions, report
    if host_ops is None:
        assert plan["offloaded_flops_fraction"] == (1 if regions else 0), report
    else:
        assert {op["op"] for op in plan["host_ops"]} == set(host_ops), report
    with counting() as grown:
        actual = jax.block_until_ready(jax.jit(function)(*placed))
    assert grown["host_fallbacks"] == fallbacks
    assert fallbacks or bool(grown["device_flops"]) == bool(regions)
    assert_close(actual, on_cpu(function, *args), tolerance)
    return sum((Counter(region["ops"]) for region in plan["regions"]), Counter())


def check_each(function, args, last_args):
    """Checks a function of one region with each of several last arguments, at the cost of one compile."""
    jitted, placed = jax.jit(function), on_npu(args)
    plan = jax_npu.explain(jitted, *placed, on_npu(last_args[0])).to_dict()
    assert (len(plan["regions"]), plan["offloaded_flops_fraction"]) == (1, 1)
    for last in last_args:
        with counting() as grown:
            actual = jax.block_until_ready(jitted(*placed, on_npu(last)))
        assert (grown["device_flops"], grown["host_fallbacks"]) == (plan["total_flops"], 0), last
        assert_close(actual, on_cpu(function, *args, last))


def places(function, *args):
    """For each argument's name, how it reaches the regions."""
    return {array["name"]: array["place"] for array in jax_npu.explain(function, *args).to_dict()["arrays"]}


def assert_a_cache_hit_is_exact(function, *args):
    """For a test that has the `cache_folder` fixture. Returns the result, which a hit repeats bit for bit."""
    fresh = jax.device_get(jax.jit(function)(*args))
    jax.clear_caches()
    with counting() as grown:
        again = jax.device_get(jax.jit(function)(*args))
    assert grown["cache_hits"] and grown["device_flops"] and not grown["device_compiles"]
    jax.tree.map(np.testing.assert_array_equal, again, fresh)
    return fresh


def run_python(code, **environment):
    """Runs a program in a new process. A variable set to None is removed."""
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, check=False)


def warnings_of(process):
    """What it printed as warnings, but for the notice of a slow compile."""
    return [line for line in process.stderr.splitlines() if "which may take a while" not in line]
