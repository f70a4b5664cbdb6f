import gc
import json
import os

import jax
import jax.numpy as jnp
import pytest

import jax_npu
from jax_npu import _plugin
from programs import batch, mixed, region, weights
from support import assert_close, counting, normal, on_cpu, on_npu, run_python

PLACES = [f"{place}_seconds" for place in ("device", "copies", "checks", "host", "compiles")]


def test_each_kind_of_time_shows_in_its_block_alone(monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    function, params, x = jax.jit(mixed), on_npu(weights()), on_npu(batch())
    with jax_npu.profile() as cold:
        function(params, x)
    with jax_npu.profile() as warm:
        function(params, x), function(params, x)
    function(params, x)
    (first,), (later,) = (json.loads(json.dumps(each.to_dict()))["functions"] for each in (cold, warm))
    assert [(row["name"], row["calls"], row["launches"]) for row in (first, later)] == [
        ("jit_mixed", n, n) for n in (1, 2)
    ]
    assert [first[place] > 0 for place in PLACES] == [True] * 5
    assert [later[place] > 0 for place in PLACES] == [True, True, False, True, False]
    assert str(warm).startswith("2 launches ran on") and "jit_mixed" in str(warm)


CAUSES = {
    "arrays are on the CPU": lambda: jax.jit(region)(weights(), batch()),
    "its arrays are on the CPU": lambda: jax.jit(region)(weights(), jax.device_get(jnp.tanh(on_npu(batch())))),
    "no jit": lambda: region(on_npu(weights()), on_npu(batch())),
    "in jit_region, not worth a call": lambda: jax.jit(region)(on_npu(weights()), batch()),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_it_says_why_nothing_ran(cause, cost_model):
    with jax_npu.profile() as profile:
        CAUSES[cause]()
    summary = str(profile).splitlines()[0]
    assert summary.startswith("Nothing ran on the NPU") and cause in summary


def test_it_gives_the_plans_reason():
    with jax_npu.profile() as profile, jax.default_matmul_precision("highest"):
        jax.jit(region)(on_npu(weights()), batch())
    assert "highest precision" in profile.to_dict()["summary"]


@pytest.mark.parametrize(("place", "says"), [("npu", "1 launch ran on"), ("cpu", "Nothing ran on the NPU")])
def test_the_option_prints_it_at_exit(place, says):
    code = f"import jax, numpy; jax.jit(lambda x: x @ x + 1)(jax.device_put(numpy.eye(8), jax.devices('{place}')[0]))"
    printed = run_python(code, JAX_NPU_PROFILE=1).stderr
    assert says in printed
    assert ("not an NPU's times" in printed) == (place == "npu" and os.environ["JAX_NPU_DEVICE"] != "npu")


DOT = 2 * 4 * 64 * 64  # The FLOPs of `batch() @ weights()["w"]`.


def row_of(profile, name):
    (row,) = (row for row in profile.to_dict()["functions"] if row["name"] == name)
    return row


def exact(x, w):
    return jnp.tanh(jnp.dot(x, w, precision="highest"))


def loop(count, body, x):
    return jax.lax.fori_loop(0, count, lambda _, x: body(x), x)


def until(w, x, n):
    def goes_on(carry):
        return carry[0] + 0 * exact(carry[1], w).sum() < n

    return jax.lax.while_loop(goes_on, lambda carry: (carry[0] + 1, exact(carry[1], w)), (0, x))[1]


# Each program, and how many dots it runs on the device and on the host for n trips.
TRIPS = {
    "a region, then the host": (lambda w, x, n: loop(n, lambda x: exact(x, w), jnp.sort(x @ w)), lambda n: (1, n)),
    "both in a trip": (lambda w, x, n: loop(n, lambda x: exact(jnp.sort(x @ w), w), x), lambda n: (n, n)),
    "known trips": (lambda w, x, n: loop(3, lambda x: exact(x, w), jnp.sort(x @ w)), lambda n: (1, 3)),
    "no region": (lambda w, x, n: loop(3, lambda x: exact(x, w), x), lambda n: (0, 3)),
    "nested": (lambda w, x, n: loop(3, lambda x: loop(n, lambda x: exact(x, w), x), x), lambda n: (0, 3 * n)),
    "a dot in the test": (until, lambda n: (0, 2 * n + 1)),
    "a branch": (
        lambda w, x, n: jax.lax.cond(n > 0, lambda: exact(exact(x, w), w), lambda: x @ w),
        lambda n: (0, 2) if n else (1, 0),
    ),
}


@pytest.mark.parametrize("name", TRIPS)
def test_flops_are_those_of_the_trips_that_ran(name):
    (program, dots), w = TRIPS[name], weights()["w"]
    function, placed = jax.jit(program), on_npu(w)
    for n in (5, 0):
        with jax_npu.profile() as profile:
            result = function(placed, batch(), n)
        row, (device, host) = row_of(profile, "jit_until" if program is until else "jit__lambda"), dots(n)
        assert (row["device_flops"], row["total_flops"]) == (device * DOT, (device + host) * DOT)
        assert row["offloaded_flops_fraction"] == device / max(device + host, 1)
        assert_close(result, on_cpu(program, w, batch(), n))


def test_a_loop_too_small_for_a_region_is_counted_and_reported(cost_model):
    def small(w, x, n):
        return loop(n, lambda x: jnp.tanh(x @ w), x)

    function, args = jax.jit(small), (on_npu(weights()["w"]), batch(), 7)
    with jax_npu.profile() as profile:
        function(*args)
    assert (row_of(profile, "jit_small")["total_flops"], row_of(profile, "jit_small")["launches"]) == (7 * DOT, 0)
    assert "not worth a call" in str(profile.report("jit_small"))
    assert function.lower(*args).compile().cost_analysis()["flops"] >= DOT


def test_bytes_and_fallbacks_go_to_their_own_function():
    first, second, params = jax.jit(region), jax.jit(mixed), on_npu(weights())
    with counting() as grown, jax_npu.profile() as profile:
        first(params, batch()), first(params, batch(1)), first(params, batch() * jnp.nan), second(params, batch())
    row, other = row_of(profile, "jit_region"), row_of(profile, "jit_mixed")
    assert row["offloaded_flops_fraction"] == 2 / 3 and other["offloaded_flops_fraction"] == 1
    assert row["bytes_copied"] + other["bytes_copied"] == grown["bytes_copied"]
    assert row["bytes_per_launch"] == row["bytes_copied"] / 2 >= batch().nbytes
    assert profile.report("jit_region").to_dict()["fallbacks"][0]["calls"] == 1


def test_the_report_is_that_of_the_plan_that_ran(cache_folder):
    params, large = on_npu(weights()), normal(32, 64)
    for is_warm in (False, True):
        jax.clear_caches()
        function = jax.jit(mixed)
        with counting() as grown, jax_npu.profile() as profile:
            function(params, batch()), function(params, batch()), function(params, large)
        function(params, large), function(params, large)
        assert bool(grown["device_compiles"]) != is_warm and row_of(profile, "jit_mixed")["plans"] == 2
        for number, x in enumerate((batch(), large)):
            assert profile.report("jit_mixed", number).to_dict() == jax_npu.explain(function, params, x).to_dict()
    with pytest.raises(ValueError, match="These did: jit_mixed"):
        profile.report("mixed")
    with pytest.raises(ValueError, match="from 0 to 1"):
        profile.report("jit_mixed", 2)


@pytest.mark.parametrize(("scale", "regions"), [(1, 1), (1e9, 0)])
def test_the_report_outlasts_the_function_and_keeps_no_array(scale, regions):
    def layer(w, x):
        return x @ w

    gc.collect(), _plugin.release_queued_objects()
    before = _plugin.live_objects()
    with jax_npu.profile() as profile:
        jax.jit(layer)(jax_npu.freeze(weights()["w"] * scale), batch())
    jax.clear_caches(), gc.collect(), _plugin.release_queued_objects()
    assert _plugin.live_objects()["arrays"] <= before["arrays"]
    report = profile.report("jit_layer")
    assert len(report.to_dict()["regions"]) == regions and "weights are gone" in str(report)


def test_a_reason_does_not_pass_to_another_function_of_the_name():
    w = on_npu(weights()["w"])
    (first := jax.jit(lambda w: exact(w, w)))(w)
    with jax_npu.profile() as profile:
        jax.jit(lambda w: w + 1)(w)
    assert first and row_of(profile, "jit__lambda")["reason"] == "it has no dot or convolution"
