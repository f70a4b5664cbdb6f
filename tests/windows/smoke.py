"""The installed Windows wheel, from end to end. Not named test_*, so that `make test` leaves it out."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu import _plugin

W, X = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32) / 8


def layer(w, x):
    return jnp.tanh(x @ w) @ w


def counts_of(fn, npu):
    """Holds a call to the CPU's result, and returns what it added to the counts."""
    before = jax_npu.stats()
    np.testing.assert_allclose(jax.jit(fn)(*jax.device_put((W, X), npu)), fn(W, X), atol=1e-4)
    return {name: count - before[name] for name, count in jax_npu.stats().items()}


def test_the_plugin_is_built_for_windows():
    assert _plugin.__file__.endswith("win_amd64.pyd")


def test_a_region(npu):
    counts = counts_of(layer, npu)
    assert (counts["region_calls"], counts["host_fallbacks"]) == (1, 0)


def test_a_host_op_between_regions(npu):
    counts = counts_of(lambda w, x: layer(w, jnp.sort(layer(w, x))), npu)
    assert (counts["region_calls"], counts["host_fallbacks"]) == (2, 0)


def test_a_region_with_a_nan_falls_back_to_the_host(npu):
    assert np.isnan(jax.jit(layer)(*jax.device_put((W, X * np.nan), npu))).all()


def test_threads_call_at_once(npu):
    fn, args = jax.jit(layer), jax.device_put((W, X), npu)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: np.asarray(fn(*args)), range(16)):
            np.testing.assert_allclose(result, layer(W, X), atol=1e-4)


@pytest.fixture
def worker(monkeypatch):
    """OpenVINO's Windows wheel holds Intel's compiler, which a region must then pass."""
    monkeypatch.setenv("JAX_NPU_COMPILER", f'"{sys.executable}"')


def test_intels_compiler_takes_a_region(npu, worker):
    assert counts_of(layer, npu)["region_calls"] == 1


def test_a_worker_is_ended_at_its_deadline(npu, worker, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_COMPILE_SECONDS", "0.01")
    assert counts_of(layer, npu)["region_calls"] == 0
    assert "timed out" in caplog.text


def test_another_process_finds_the_cache_and_exits_cleanly(cache_folder):
    program = """
import json, jax, jax_npu, numpy as np
x = jax.device_put(np.ones((64, 64), np.float32), jax.devices("npu")[0])
assert (np.asarray(jax.jit(lambda x: x @ x + 1)(x)) == 65).all()
print(json.dumps(jax_npu.stats()))
"""
    for compiles, hits in ((1, 0), (0, 1)):
        run = subprocess.run([sys.executable, "-c", program], input="", capture_output=True, text=True, timeout=300)
        assert run.returncode == 0, run.stderr
        counts = json.loads(run.stdout)
        assert (counts["device_compiles"], counts["cache_hits"], counts["region_calls"]) == (compiles, hits, 1)
    assert len(list(cache_folder.glob("*.jaxnpu"))) == 1
