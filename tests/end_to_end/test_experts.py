"""A mixture of experts on the device: it costs what the chosen experts cost, and their weights stay there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.passes.fit import experts
from support import assert_close, check, counting, normal, on_cpu, on_npu, places

EXPERTS, CHOSEN, WIDTH = 8, 2, 48


def by_groups(x, w, chosen):
    order = jnp.argsort(chosen.ravel())
    y = lax.ragged_dot(x.reshape(-1, WIDTH)[order], w, jnp.bincount(chosen.ravel(), length=EXPERTS))
    return y[jnp.argsort(order)].reshape(x.shape)


def by_take(x, w, chosen):
    return jnp.einsum("tkd,tkdf->tkf", x, jnp.take(w, chosen, 0))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(experts, "_WEIGHTS_OF_A_PIECE", 32 * WIDTH)


@pytest.mark.parametrize(("dense", "tokens", "most"), [(by_groups, 1, 1), (by_take, 1, 1), (by_groups, 20, 3)])
def test_a_layer_is_one_launch_for_its_chosen_experts(dense, tokens, most):
    def layer(params, x):
        gates, chosen = lax.top_k(jnp.dot(x, params["router"], precision="highest"), CHOSEN)
        hidden = jax.nn.silu(dense(jnp.stack([x] * CHOSEN, 1), params["up"], chosen))
        return (dense(hidden, params["down"], chosen) * gates[..., None]).sum(1)

    params = {name: normal(EXPERTS, WIDTH, WIDTH, seed=len(name)) for name in ("up", "down")}
    params["router"] = normal(WIDTH, EXPERTS)
    jitted, placed = jax.jit(layer), on_npu(params)
    jitted(placed, normal(tokens, WIDTH))
    with counting() as grown:
        actual = jax.block_until_ready(jitted(placed, x := normal(tokens, WIDTH, seed=1)))
    needed = 2 * 2 * tokens * CHOSEN * WIDTH * WIDTH
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert needed <= grown["device_flops"] <= most * needed
    assert grown["bytes_copied"] < params["up"].nbytes / 2
    assert_close(actual, on_cpu(layer, params, x))


def scaled(integers, scales, x, chosen):
    weights = integers[chosen] * scales[chosen]
    return jnp.einsum("td,tkdf->tkf", x, weights.reshape(*chosen.shape, WIDTH, WIDTH))


@pytest.mark.parametrize(
    ("scales", "place"),
    [((1, 1, WIDTH), "resident"), ((3, 1, WIDTH), "resident"), ((1, 1, 1), "resident"), ((1, 1, WIDTH), "constant")],
)
def test_integer_experts_stay_integers(scales, place):
    integers = normal(EXPERTS, scales[0], WIDTH // scales[0], WIDTH, scale=20).astype(np.int8)
    weights, data = (integers, normal(EXPERTS, *scales)), (normal(1, WIDTH), np.array([[7, 2]], np.int32))
    weights = jax_npu.freeze(weights) if place == "constant" else on_npu(weights)
    plan = jax_npu.explain(scaled, *weights, *data).to_dict()
    assert [array["place"] for array in plan["arrays"][:2]] == [place] * 2
    assert plan["regions"][0]["weight_bytes"] < 1.5 * integers.size
    with counting() as grown:
        assert_close(jax.jit(scaled)(*weights, *data), on_cpu(scaled, *jax.device_get(weights), *data))
    assert grown["device_flops"] and not grown["host_fallbacks"]


@pytest.mark.parametrize("platform", ["3720", "4000"])
def test_rows_beyond_the_groups_are_zero(platform, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)
    args = normal(5, WIDTH), normal(EXPERTS, WIDTH, 40), np.array([0, 2, 0, 0, 1, 0, 0, 1], np.int32)
    assert places(lambda x, w, sizes: lax.ragged_dot(x, w, sizes), *on_npu(args))["w"] == "resident"
    assert check(lax.ragged_dot, *args)["matmul"] == (1 if platform == "3720" else 5 * 2)


def test_a_choice_out_of_range_gives_nan():
    def function(w, x, chosen):
        return by_take(by_take(x, w, chosen), w, chosen)

    check(function, normal(EXPERTS, WIDTH, WIDTH), normal(1, 2, WIDTH), np.array([[3, 99]], np.int32), fallbacks=1)


def test_gradients_run_on_the_device():
    def gradients(w, x, sizes):
        return jax.grad(lambda w, x: jnp.tanh(lax.ragged_dot(x, w, sizes)).sum(), (0, 1))(w, x)

    check(gradients, normal(4, 16, 16, scale=0.2), normal(24, 16), np.array([1, 17, 0, 4], np.int32))


@pytest.mark.parametrize(("compress", "most_bytes", "tolerance"), [("int8", 1.2, 0.02), ("int4", 0.8, 0.2)])
def test_frozen_experts_are_compressed(compress, most_bytes, tolerance):
    x, w, sizes = normal(2, 64), normal(EXPERTS, 64, WIDTH), np.array([0, 1, 0, 0, 0, 0, 0, 1], np.int32)
    frozen = jax_npu.freeze(w, compress=compress)
    (region,) = jax_npu.explain(lax.ragged_dot, x, frozen, sizes).to_dict()["regions"]
    assert region["weight_bytes"] < most_bytes * w.size
    assert_close(jax.jit(lax.ragged_dot)(x, frozen, sizes), on_cpu(lax.ragged_dot, x, w, sizes), tolerance)
