import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from support import check, normal

W, X = normal(16, 16, scale=0.25), normal(8, 16)


def reasons(function, *args):
    return {op["op"]: op["reason"] for op in jax_npu.explain(function, *args).to_dict()["host_ops"]}


def test_a_sort_between_two_matmuls():
    check(lambda w, x: jnp.sort(x @ w) @ w, W, X, regions=2, host_ops=["sort"])


def test_a_path_around_a_host_op_makes_no_cycle():
    def function(w, x):
        y = jnp.tanh(x @ w)
        return (y + jnp.sort(y)) @ w + y

    check(function, W, X, regions=2, host_ops=["add", "sort", "tanh"])


def test_independent_dots_share_a_region():
    check(lambda w, x: (x @ w, w @ x.T, x @ w, x), W, X, host_ops=[])


def test_work_before_the_first_dot_joins_its_region():
    check(lambda w, x: jnp.tanh(x / 0.25) @ w, W, X, host_ops=[])


def test_what_magnifies_rounding_is_done_before_the_device_rounds():
    check(lambda w, x: jnp.sin(1000 * x) @ w, W, X, host_ops=["multiply", "sine"])
    check(lambda w, x: jnp.where(x > 0.1, 1.0, -1.0) @ w, W, X)
    assert reasons(lambda w, x: jnp.where(x > 0.1, 1.0, -1.0) @ w, W, X) == {
        "compare": "its input is exact on the host, and rounding it could change the result"
    }


def test_a_few_rows_of_a_large_input_are_cut_out_on_the_host():
    check(lambda w, x: x[:2] @ w, W, normal(64, 16), host_ops=["slice"])


def test_regions_inside_loops_and_branches():
    def function(w, x):
        y, sums = lax.scan(lambda h, row: (h := jnp.tanh(h @ w + row), h.sum()), x[0], x)
        y = lax.while_loop(lambda h: jnp.abs(h).max() < 100, lambda h: 3 * h @ w, y)
        return lax.cond(sums[0] > 0, lambda: y @ w, lambda: w @ y)

    check(function, W, X, regions=4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: jnp.dot(x, w, precision="highest"), "highest precision"),
        (lambda w, x: jnp.dot(x, w, precision=lax.DotAlgorithmPreset.F32_F32_F32), "algorithm"),
        (lambda w, x: (x * 1e4).astype(jnp.int32) @ (w * 1e4).astype(jnp.int32), "int32"),
        (lambda w, x: (x * 1j) @ w, "complex64"),
        (lambda w, x: x[:0] @ w, "empty"),
    ],
)
def test_exact_dots_stay_on_the_host(function, reason):
    check(function, W, X, regions=0)
    assert reason in reasons(function, W, X).get("dot_general", "empty")


def test_the_cost_model_leaves_small_work_on_the_host(cost_model):
    check(lambda w, x: jnp.tanh(x @ w), W, X, regions=0)
    assert "not worth a call" in reasons(lambda w, x: jnp.tanh(x @ w), W, X)["dot_general"]
    check(lambda w, x: jnp.tanh(x @ w), normal(512, 512, scale=0.05), normal(256, 512))


def test_the_cost_model_counts_the_hosts_passes_for_a_norm(cost_model):
    w, x = normal(16, 32), normal(32768, 16)
    check(lambda w, x: jnp.tanh(x @ w), w, x, regions=0)
    check(lambda w, x: jax.nn.standardize(x @ w), w, x)


def test_a_lone_op_must_be_large(cost_model):
    check(jnp.matmul, normal(256, 512), normal(512, 512), regions=0)
    check(jnp.matmul, normal(1024, 1024), normal(1024, 512))


def test_an_optimiser_step_keeps_its_weights_in_f32():
    def step(params, x):
        gradients = jax.grad(lambda p: jnp.tanh(x @ p["w"] + p["b"]).sum())(params)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, gradients)

    check(step, {"w": W, "b": np.ones(16, np.float32)}, X, host_ops=["multiply", "subtract"])
