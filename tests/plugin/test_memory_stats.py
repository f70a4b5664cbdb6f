import gc

import jax
import pytest

import jax_npu
from jax_npu import _plugin
from support import normal, on_npu


@pytest.fixture
def grown(npu):
    """Tells by how many bytes the memory in use has grown during the test."""

    def in_use():
        _plugin.release_queued_objects()
        return npu.memory_stats()["bytes_in_use"]

    gc.collect()
    before = in_use()
    return lambda: in_use() - before


def test_an_array_counts_once_until_it_is_freed(npu, grown):
    before, x = npu.memory_stats(), on_npu(normal(512, 512))
    same = jax.jit(lambda x, y: (x, y + 1))(x, 1)[0]
    stats = npu.memory_stats()
    assert grown() == x.nbytes <= stats["largest_alloc_size"] and stats["num_allocs"] > before["num_allocs"]
    assert stats["bytes_in_use"] <= stats["peak_bytes_in_use"] < stats["bytes_limit"]
    assert {"bytes_reserved", "peak_bytes_reserved", "largest_free_block_bytes", "pool_bytes"} <= stats.keys()
    del x, same
    assert grown() == 0 and npu.memory_stats()["peak_bytes_in_use"] >= stats["peak_bytes_in_use"]


@pytest.mark.parametrize(("device", "copy"), [("emulator", 0), ("emulator-fp16", 0.5)])
def test_a_device_copy_counts_unless_it_is_the_array_itself(device, copy, grown, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", device)
    monkeypatch.setenv("JAX_NPU_BIND", "frozen")
    function, w = jax.jit(lambda w, x: x @ w.T), on_npu(normal(512, 512))
    held = jax_npu.stats()["device_bytes"]
    function(w, normal(2, 512))
    assert jax_npu.stats()["device_bytes"] - held >= w.nbytes / 2
    assert 0 < grown() - (1 + copy) * w.nbytes < w.nbytes / 8  # The rest is the model and its ports.
    del w
    jax.clear_caches()
    assert grown() == 0


def test_a_donated_array_does_not_count_twice_during_the_call(grown):
    def step(x):
        jax.debug.callback(lambda: during.append(grown()))
        return x + 1

    during, x = [], on_npu(normal(512, 512))
    result = jax.jit(step, donate_argnums=0)(x)
    assert during == [0] and grown() == result.nbytes
