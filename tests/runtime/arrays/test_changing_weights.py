"""Weights that change in each call reuse their device memory and their request, and none is ever read stale."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu import _plugin
from jax_npu.runtime.arrays import copying
from jax_npu.runtime.execution import binding
from support import PORT_BYTES, TOLERANCE, assert_close, counting, normal, on_npu, places

A = normal(4, 64)
WARM = 5  # Four arrays get copies of their own, and the fifth gets the copy that is reused.


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)


def matrices(count, shape=(64, 32)):
    return [normal(*shape, seed=seed, scale=0.1) for seed in range(count)]


def layer(a, b):
    return jnp.tanh(a @ b)


def assert_right(function, b, plain=None):
    assert_close(function(A, b), np.tanh(A @ np.asarray(b if plain is None else plain)))


def copies():
    return _plugin.live_objects()["copies"]


@pytest.mark.parametrize("is_held", [False, True], ids=["dropped", "held"])
def test_data_that_was_taken_for_a_weight_needs_no_python_and_no_more_memory(is_held, arranged_in_python):
    function, data = jax.jit(layer), on_npu(matrices(24)) if is_held else matrices(24)
    assert places(layer, on_npu(A), data[0])["b"] == "resident"
    with jax.default_device(jax.devices("npu")[0]):
        for b in data[:WARM]:
            assert_right(function, b)
        for b in data[WARM:] + data[WARM:]:
            with counting() as grown:
                assert_right(function, b)
            assert (grown["region_calls"], grown["host_fallbacks"], grown["device_bytes"]) == (1, 0, 0)
    assert len(arranged_in_python) == WARM - 1


def test_functions_share_the_copy_of_donated_parameters_in_each_step(arranged_in_python):
    update = jax.jit(lambda w: jnp.roll(w, 1, 0), donate_argnums=0)
    functions, (plain,) = [jax.jit(layer), jax.jit(lambda a, b: jnp.tanh(jnp.abs(a) @ b))], matrices(1)
    w, a = on_npu((plain, np.abs(A)))
    for step in range(WARM + 3):
        w, plain = update(w), np.roll(plain, 1, 0)
        with counting() as grown:
            results = [function(a, w) for function in functions]
        assert_close(results, [np.tanh(np.abs(A) @ plain)] * 2)
        if step >= WARM:
            assert (grown["bytes_copied"], grown["device_bytes"]) == (PORT_BYTES * (w.size + 2 * results[0].size), 0)
    assert len(arranged_in_python) == WARM - 1


def test_an_array_whose_copy_went_to_another_is_still_right_in_every_function():
    changing, other, held = jax.jit(layer), jax.jit(lambda a, b: jnp.tanh(a @ b)), on_npu(matrices(WARM + 3))
    for earlier, b in itertools.pairwise(held):
        for function, array in ((changing, b), (other, b), (other, earlier), (changing, earlier)):
            assert_right(function, array)


@pytest.mark.parametrize(("count", "shape"), [(8, (64, 32)), (20, (64, 8192))], ids=["few", "large"])
def test_weights_that_take_turns_each_keep_a_copy(count, shape):
    function, layers = jax.jit(layer), on_npu(matrices(count, shape))
    for _ in range(3):
        with counting() as grown:
            for w in layers:
                assert_right(function, w)
    assert grown["bytes_copied"] == count * PORT_BYTES * (A.size + len(A) * shape[1])


def test_threads_never_overwrite_each_others_weights():
    function, data = jax.jit(layer), matrices(16, (64, 512))
    shared = on_npu(data)

    def call(number):
        assert_right(function, shared[number % 16] if number % 3 else on_npu(data[number % 16]), data[number % 16])

    call(0)
    with counting() as grown, ThreadPoolExecutor(4) as threads:
        list(threads.map(call, np.random.default_rng(0).permutation(300)))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (300, 0)


def test_a_copy_is_not_taken_back_while_a_launch_holds_it(monkeypatch):
    """Python packs the int4 weights of a launch that has its copy of `b` already. Another call starts meanwhile."""
    function, arranged = jax.jit(lambda a, b, q: jnp.tanh(a @ b) @ q.astype(jnp.float32)), copying.arranged
    data, q = matrices(WARM + 2), np.eye(32).astype(jnp.int4)
    for b in data[:WARM]:
        function(A, *on_npu((b, q)))

    def interrupt(copy, array):
        monkeypatch.setattr(copying, "arranged", arranged)
        assert_close(function(A, *on_npu((data[-1], q))), np.tanh(A @ data[-1]))
        return arranged(copy, array)

    monkeypatch.setattr(copying, "arranged", interrupt)
    with counting() as grown:
        assert_close(function(A, *on_npu((data[-2], q))), np.tanh(A @ data[-2]))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (2, 0)


@pytest.mark.parametrize("form", ["int8", "int4", jnp.int8, jnp.int4])
def test_compressed_and_integer_weights_reuse_their_copies_too(form):
    def place(b):
        return jax_npu.freeze(b, form) if isinstance(form, str) else on_npu((20 * b).round().astype(form))

    function, data = jax.jit(lambda a, b: a @ b.astype(jnp.float32)), matrices(WARM)
    expected = [function(A, place(b)) for b in data]
    before = copies()
    for b, result in zip(data, expected, strict=True):
        placed = place(b)
        with counting() as grown:
            assert_close(function(A, placed), result, 0)
        assert (grown["region_calls"], grown["host_fallbacks"], copies()) == (1, 0, before)


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_a_reused_copy_has_the_range_of_its_present_weights(value, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, data = jax.jit(lambda a, b: a @ b), matrices(WARM + 2, (64, 256))
    data[WARM][0, 1] = value  # The sample that chooses a plan misses this element.
    for number, b in enumerate(data):
        with counting() as grown:
            assert_close(function(A, on_npu(b)), A @ b, max(TOLERANCE, 2e-3))
        assert grown["host_fallbacks"] == (number == WARM)


@pytest.mark.parametrize("ending", ["the weights settle", "the function is dropped"])
def test_the_reused_copy_is_freed_when(ending):
    gc.collect()
    function, before = jax.jit(lambda a, b: a @ b), copies()
    for b in matrices(WARM):
        function(A, w := on_npu(b))
    for _ in range(20 * (ending == "the weights settle")):
        function(A, w)
    del w
    if ending == "the function is dropped":
        assert copies() == before + 1
        del function
        for _ in range(3):
            _plugin.release_queued_objects(), gc.collect()
    assert copies() == before
