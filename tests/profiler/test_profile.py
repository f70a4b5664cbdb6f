import json
import os

import jax
import jax.numpy as jnp
import pytest

import jax_npu
from programs import batch, mixed, region, weights
from support import on_npu, run_python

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
