"""`explain` and the profile take a bucketed function."""

import inspect

import jax
import jax.numpy as jnp

import jax_npu
from support import normal, on_npu


def pooled(params, x):
    return jnp.tanh(x @ params["w"] + params["b"]).mean(0)


def weights():
    return on_npu({"w": normal(32, 32), "b": normal(32)})


LINE = f"test_reports.py:{inspect.getsourcelines(pooled)[1] + 1}"


def test_explain_shows_the_bucket_with_the_users_names_and_lines():
    function, arguments = jax_npu.bucket(pooled, (None, "t, _")), (weights(), normal(5, 32))
    for given in (arguments, jax.eval_shape(lambda: arguments)):
        report = jax_npu.explain(function, *given)
        places = {array["name"]: array["place"] for array in report.to_dict()["arrays"]}
        assert (places["params['w']"], places["x"]) == ("constant", "copied")
        assert report.to_dict()["total_flops"] == 2 * 8 * 32 * 32
        assert LINE in str(report.to_dict())


def test_the_profile_has_a_plan_for_each_bucket():
    function, params = jax_npu.bucket(pooled, (None, "t, _")), weights()
    with jax_npu.profile() as profile:
        for length in (5, 6, 9):
            function(params, normal(length, 32))
    (row,) = profile.to_dict()["functions"]
    assert (row["name"], row["calls"], row["launches"], row["plans"]) == ("jit_pooled", 3, 3, 2)
    assert LINE in str(profile.report("jit_pooled").to_dict())
