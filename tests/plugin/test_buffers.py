"""No call, transfer or donation changes an array that someone still holds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from programs import PROGRAMS, batch, weights
from support import assert_close, counting, on_cpu, on_npu

pytestmark = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def aligned(array):
    """A copy that XLA and the NPU could both use in place."""
    memory = np.empty(array.nbytes + 4096, np.uint8)
    copy = memory[-memory.ctypes.data % 4096 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_a_later_call_never_overwrites_a_result(program):
    function, params = jax.jit(program), on_npu(weights())
    with counting() as grown:
        results = [function(params, batch(seed)) for seed in range(8)]
    assert grown["region_calls"] == (0 if program is PROGRAMS["host"] else 8)
    assert_close(results, [on_cpu(program, weights(), batch(seed)) for seed in range(8)])


def test_changing_a_numpy_array_affects_the_next_call_only(program):
    function, params, x = jax.jit(program), jax.tree.map(aligned, weights()), aligned(batch())
    placed = on_npu((params, x))
    with jax.default_device(jax.devices("npu")[0]):
        results = []
        for seed in range(6):
            x[...], params["w"][...] = batch(seed), weights(seed)["w"]
            results.append(function(params, x))
    changed = [weights() | {"w": weights(seed)["w"]} for seed in range(6)]
    assert_close(results, [on_cpu(program, changed[seed], batch(seed)) for seed in range(6)])
    assert_close(placed, (weights(), batch()), tolerance=0)
    assert_close(function(*placed), results[0])


def test_donation_changes_no_numpy_view_and_no_copy(program):
    function, params, source = jax.jit(program, donate_argnums=1), on_npu(weights()), aligned(batch())
    x = on_npu(source)
    for _ in range(6):  # First our own memory, then results.
        expected = np.array(x + 0)
        others = [np.asarray(x), jax.device_put(x, jax.devices("cpu")[0]), jnp.copy(x), jax.jit(lambda x: x)(x)]
        x = function(params, x)
        assert_close(others, [expected] * len(others), tolerance=0)
        assert_close(x, on_cpu(program, weights(), expected))
    np.testing.assert_array_equal(source, batch())


def test_donating_an_array_of_the_cpu_changes_no_numpy_array(program):
    source = aligned(batch())
    x = on_npu(jax.device_put(source, jax.devices("cpu")[0]))
    jax.jit(program, donate_argnums=1)(on_npu(weights()), x)
    np.testing.assert_array_equal(source, batch())


def test_donating_one_of_two_equal_results_spares_the_other(program):
    params = on_npu(weights())
    first, second = jax.jit(lambda params, x: (program(params, x),) * 2)(params, batch())
    jax.jit(lambda x: x + 1, donate_argnums=0)(first)
    assert_close(second, on_cpu(program, weights(), batch()))


def test_a_result_outlives_its_arguments_and_its_program(program):
    params, x = on_npu((weights(), batch()))
    results = jax.jit(lambda params, x: (program(params, x), x, params["b"]))(params, x)
    for array in jax.tree.leaves((params, x)):
        array.delete()
    jax.clear_caches()
    jax.jit(program)(*on_npu((weights(1), batch(1))))  # Would take the freed memory.
    assert_close(results, (on_cpu(program, weights(), batch()), batch(), weights()["b"]))


def test_deleted_and_donated_arrays_give_the_usual_errors(program):
    function, (params, x) = jax.jit(program, donate_argnums=1), on_npu((weights(), batch()))
    y = function(params, x)
    assert x.is_deleted()
    with pytest.raises(RuntimeError, match="Array has been deleted"):
        np.asarray(x)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        function(params, x)
    with pytest.raises((RuntimeError, ValueError), match="donate"):
        jax.jit(lambda x, y: program(params, x) + y, donate_argnums=0)(y, y)
    params["w"].delete()  # Although it is compiled in.
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        function(params, y)


def test_many_threads_call_one_function_with_two_sets_of_weights(program):
    threads, function, start = 8, jax.jit(program), threading.Barrier(8)
    sets = on_npu([weights(0), weights(1)])
    expected = [[on_cpu(program, weights(i), batch(seed)) for i in range(2)] for seed in range(threads)]

    def work(seed):
        start.wait()  # The first call, which compiles, is contended too.
        return [function(sets[(seed + i) % 2], batch(seed)) for i in range(50)]

    with ThreadPoolExecutor(threads) as pool:
        for seed, results in enumerate(pool.map(work, range(threads))):
            assert_close(results, [expected[seed][(seed + i) % 2] for i in range(50)])


def test_threads_fall_back_and_donate_at_once(program):
    function, params = jax.jit(program, donate_argnums=1), on_npu(weights())
    inputs = [batch(), np.full_like(batch(), np.nan)] * 50
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: function(params, on_npu(x)), inputs))
    assert_close(results, [on_cpu(program, weights(), x) for x in inputs])
