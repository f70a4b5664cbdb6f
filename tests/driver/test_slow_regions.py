"""A region that crawls on the NPU, or whose job the kernel ends, moves to the host. The stand-in plays the delays."""

import time

import jax
import pytest

import jax_npu
import stand_in
from jax_npu.compiler.plan import cost
from jax_npu.runtime.execution import upgrades
from jax_npu.runtime.guard.reference import Answer
from programs import batch, region, weights
from support import assert_close, counting, normal, on_cpu, on_npu

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture
def host_takes(monkeypatch):
    """Sets the seconds that a check finds the host to take."""
    return lambda seconds: monkeypatch.setattr(Answer, "seconds", property(lambda _: seconds, lambda *_: None), False)


def on_the_device(function, params, calls, pause=0):
    """Whether the device answered each of some calls."""
    expected, x, found = on_cpu(region, params, batch()), on_npu(batch()), []
    for _ in range(calls):
        time.sleep(pause)
        with counting() as grown:
            actual = function(params, x)
        assert_close(actual, expected)
        found.append(bool(grown["device_flops"]))
    return found


def test_a_region_that_crawls_moves_for_good(host_takes, monkeypatch, caplog):
    host_takes(0.005)
    monkeypatch.setenv("STAND_IN_LAUNCH_MS", "25")
    function = jax.jit(region)
    # The first launch comes before the host is timed.
    assert on_the_device(function, on_npu(weights()), 60) == [True] * 6 + [False] * 54
    assert on_the_device(function, on_npu(weights(1)), 1) == [False]
    (warning,) = caplog.messages
    assert "slower on the NPU than on the host" in warning and "against 5 ms" in warning


def test_the_hosts_time_has_no_compile_in_it(monkeypatch):
    monkeypatch.setenv("STAND_IN_LAUNCH_MS", "25")
    monkeypatch.setattr(time, "perf_counter", lambda: compiles[0])
    compiles, compile_for_host = [1.0], jax_npu.jax_bridge.host.HostExecutable.__init__

    def slowly(*args):
        compiles[0] += 1
        compile_for_host(*args)

    monkeypatch.setattr(jax_npu.jax_bridge.host.HostExecutable, "__init__", slowly)
    assert not on_the_device(jax.jit(region), on_npu(weights()), 7)[-1]


def test_a_region_that_is_a_little_slower_stays_and_the_profile_has_both_times(host_takes, monkeypatch, caplog):
    host_takes(0.02)
    monkeypatch.setenv("STAND_IN_LAUNCH_MS", "25")
    with jax_npu.profile() as profile:
        assert all(on_the_device(jax.jit(region), on_npu(weights()), 8))
    (row,) = profile.to_dict()["functions"]
    assert row["device_seconds"] > row["host_instead_seconds"] == pytest.approx(8 * 0.02)
    assert "160.0" in str(profile) and not caplog.messages


def test_slow_launches_must_come_in_a_row(host_takes, monkeypatch):
    host_takes(0.01)
    function, params = jax.jit(region), on_npu(weights())
    for delay, calls in [(45, 4), (0, 2)] * 2:
        monkeypatch.setenv("STAND_IN_LAUNCH_MS", str(delay))
        assert all(on_the_device(function, params, calls))


def test_wakes_from_idle_move_nothing(host_takes, monkeypatch):
    host_takes(0.01)
    monkeypatch.setenv("STAND_IN_WAKE_MS", "45")
    with counting() as grown:
        assert all(on_the_device(jax.jit(region), on_npu(weights()), 12, pause=0.015))
    assert grown["region_calls"] == 13  # One launch more showed that a warm one is quick.


@pytest.mark.parametrize("option", ["JAX_NPU_DEVICE=emulator-fp16", "JAX_NPU_STRICT=1"])
def test_nothing_moves_on_an_emulator_or_if_the_host_is_ruled_out(option, monkeypatch):
    monkeypatch.setenv(*option.split("="))
    bindings = []
    monkeypatch.setattr(jax_npu._plugin.Region, "note_host", lambda _, seconds, is_binding: bindings.append(is_binding))
    assert on_the_device(jax.jit(region), on_npu(weights()), 1) == [True] and bindings == [False]


def test_a_job_that_the_kernel_ends_is_named_and_not_tried_again(monkeypatch, caplog):
    params, before = on_npu(weights()), stand_in.count("timeouts")
    with monkeypatch.context() as playing:
        playing.setenv("STAND_IN_LAUNCH_MS", "2000")
        assert not any(on_the_device(jax.jit(region), params, 20))
        (warning,) = caplog.messages
        assert "the kernel ended its region's job after 2." in warning and "tdr_timeout_ms" in warning
        jax.clear_caches()
        with counting() as grown:
            assert not any(on_the_device(jax.jit(region), params, 2))
        assert "remembered from an earlier try" in caplog.messages[-1] and not grown["device_compiles"]
    assert stand_in.count("timeouts") == before + 1
    assert on_the_device(jax.jit(region), on_npu(weights(1)), 1) == [True]  # The NPU is open again.


def test_pieces_that_are_slow_in_all_are_not_joined_into_one_long_job(host_takes, monkeypatch):
    def stack(layers, x):
        for w in layers:
            x = jax.numpy.tanh(x @ w)
        return x @ layers[0]

    def compiles_after_a_call(delay):
        monkeypatch.setenv("STAND_IN_LAUNCH_MS", str(delay))
        with counting() as grown:
            jax.block_until_ready(function(layers, on_npu(normal(4, 32))))
            jax_npu.wait_for_compiles()
        assert grown["region_calls"] >= 6 and not grown["host_fallbacks"]
        return grown["device_compiles"]

    host_takes(100)
    monkeypatch.setattr(cost, "_SECONDS_A_WEIGHT", 0.01)
    monkeypatch.setattr(cost, "most_launches", lambda *_: 100)
    monkeypatch.setattr(upgrades, "LAUNCHES_BEFORE_A_COMPILE", 2)
    function, layers = jax.jit(stack), jax_npu.freeze([normal(32, 32, seed=seed, scale=0.2) for seed in range(6)])
    compiles_after_a_call(0)
    assert [*map(compiles_after_a_call, (170, 0))] == [0, 1]
