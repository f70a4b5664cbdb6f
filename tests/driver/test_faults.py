"""For each fault of the driver: the right answer, one clear warning, and the device in use again afterwards."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stand_in
from jax_npu import cli
from programs import batch, region, weights
from support import assert_close, counting, on_cpu, on_npu

pytestmark = pytest.mark.usefixtures("cache_folder")


def launches(function, params, program=region):
    """Calls it, checks the answer, and says how many of its results came from the device."""
    before = stand_in.count("launches")
    with counting() as grown:
        assert_close(function(params, batch()), on_cpu(program, weights(), batch()))
    return stand_in.count("launches") - before if grown["device_flops"] else 0


def returns_to_the_device(function, params, program=region):
    return any(launches(function, params, program) for _ in range(20)) and launches(function, params, program)


BEFORE_THE_FIRST_CALL = {
    "no compiler": "install intel-driver-compiler-npu",
    "compiler out of memory": "OUT_OF_HOST_MEMORY",
    "compiler hangs": "timed out",
    "out of memory": "OUT_OF_HOST_MEMORY",
    "lost": "device was lost",
    "job hangs": "device was lost",
    "narrow ports": "other ports",
}


@pytest.mark.parametrize("fault", BEFORE_THE_FIRST_CALL)
def test_a_fault_that_passes(fault, monkeypatch, caplog):
    function, params = jax.jit(region), on_npu(weights())
    launches(jax.jit(lambda p, x: jnp.tanh(p["b"] + x @ p["w"] * 1)), params)  # The device is open by now.
    jax.clear_caches()
    cli.main(["cache", "clear"])
    with monkeypatch.context() as playing:
        playing.setenv("STAND_IN_FAULT", fault)
        if fault == "compiler hangs":
            playing.setenv("JAX_NPU_COMPILE_SECONDS", "5")
        assert not any(launches(function, params) for _ in range(1 if fault == "compiler hangs" else 2))
    (warning,) = caplog.messages
    assert BEFORE_THE_FIRST_CALL[fault] in warning
    assert returns_to_the_device(function, params)
    assert len(caplog.messages) == 1


def looped(params, x):
    return lax.fori_loop(0, 3, lambda _, h: jnp.sort(region(params, h)), x)


@pytest.mark.parametrize("fault", ["lost", "job hangs"])
def test_a_device_that_is_lost_under_several_functions(fault, monkeypatch, caplog):
    params, programs = on_npu(weights()), {jax.jit(program): program for program in (region, looped)}
    for loss in (1, 2):
        assert all(returns_to_the_device(function, params, program) for function, program in programs.items())
        contexts = stand_in.count("contexts")
        with monkeypatch.context() as playing:
            playing.setenv("STAND_IN_FAULT", fault)
            assert not any(launches(function, params, programs[function]) for function in [*programs] * 3)
        with counting() as grown:
            assert all(returns_to_the_device(function, params, program) for function, program in programs.items())
        assert not grown["device_compiles"] and stand_in.count("contexts") > contexts
        assert len(caplog.messages) == loss and "device was lost" in caplog.messages[-1]


def test_a_refusal_gives_the_compilers_reason_and_is_remembered(monkeypatch, caplog):
    params = on_npu(weights())
    with monkeypatch.context() as playing:
        playing.setenv("STAND_IN_FAULT", "refusal")
        assert not launches(jax.jit(region), params)
    (warning,) = caplog.messages
    assert "error: cannot tile 'MatMul_3'" in warning and len(warning) < 500
    jax.clear_caches()
    assert not launches(jax.jit(region), params) and "jax-npu cache clear" in caplog.text
    cli.main(["cache", "clear"])
    jax.clear_caches()
    assert launches(jax.jit(region), params)


def test_a_blob_from_another_driver_is_compiled_again(monkeypatch, caplog):
    params = on_npu(weights())
    for version, compiles in (("1", 1), ("2", 1), ("2", 0)):
        monkeypatch.setenv("STAND_IN_BLOB_VERSION", version)
        jax.clear_caches()
        with counting() as grown:
            assert launches(jax.jit(region), params)
        assert grown["device_compiles"] == compiles
    (warning,) = caplog.messages
    assert "compiled again" in warning and "another version of the driver" in warning


@pytest.mark.parametrize(("fault", "says"), [("out of memory", "OUT_OF_HOST_MEMORY"), ("lost", "device was lost")])
def test_device_copies_are_made_again_after_a_fault(fault, says, monkeypatch, caplog):
    def step(w, cache, x, at):
        cache = lax.dynamic_update_slice(cache, jnp.tanh(x @ w), (at, 0))
        return x @ cache.T, cache

    function, cache, used = jax.jit(step), on_npu(jnp.zeros((32, 64))), []
    for at in range(12):
        with monkeypatch.context() as playing, counting() as grown:
            if at in (2, 3):
                playing.setenv("STAND_IN_FAULT", fault)
            if at < 3:
                w = on_npu(weights(at)["w"])
            expected = on_cpu(step, w, cache, batch(at), at)
            _, cache = actual = function(w, cache, batch(at), at)
        assert_close(actual, expected)
        used.append(bool(grown["device_flops"]))
    assert used[:4] == [True, True, False, False] and used[-1]
    (warning,) = caplog.messages
    assert says in warning
