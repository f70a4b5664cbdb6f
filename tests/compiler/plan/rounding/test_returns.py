"""What the host takes from a region, and what it computes itself. Checks are off, so placement alone counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.plan.partition import AFTER_THE_DOTS
from support import check, counting, normal, on_cpu, on_npu
from yardstick import like_a_tpu

W, X = normal(16, 16, scale=0.25), normal(64, 16)
STACK = list(normal(8, 16, 16, scale=0.25))
IDS = np.arange(30001, 30065, dtype=np.float32)[:, None]


pytestmark = pytest.mark.usefixtures("unchecked_half_precision")


def as_exact_as_a_tpu(function, *args):
    """Asserts that one launch does every dot, and that no result is further off than on a TPU. Returns the plan."""
    placed = on_npu(args)
    plan = jax_npu.explain(function, *placed).to_dict()
    with counting() as grown:
        actual = jax.tree.leaves(jax.jit(function)(*placed))
    assert (len(plan["regions"]), plan["offloaded_flops_fraction"], grown["host_fallbacks"]) == (1, 1, 0)
    assert grown["device_flops"] == plan["total_flops"]
    expected, yardstick = jax.tree.leaves(on_cpu(function, *args)), like_a_tpu(function, *args)(*args)
    for ours, exact, theirs in zip(actual, expected, yardstick, strict=True):
        assert np.linalg.norm(np.subtract(np.asarray(ours), exact)) <= np.linalg.norm(theirs - np.asarray(exact))
    return plan


def rms(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


TAILS = {
    "offset": lambda y: y * 0.02 + 48.85,
    "saturated": lambda y: jax.nn.sigmoid(y + 9),
    "softmax": lambda y: jax.nn.softmax(y / 100),
    "sums": lambda y: ((y + 30) ** 2).sum(0),
    "ids": lambda y: jnp.concatenate([IDS, y], 1),
    "chosen ids": lambda y: jnp.where(X > 0, IDS, y),
    "threshold beyond f16's digits": lambda y: jnp.maximum(y, 1000.1),
    "rows": lambda y: jnp.asarray(1e3 + X).at[np.arange(8)].add(y[:8]),
    "pooled": lambda y: lax.reduce_window(y + 100, 0.0, lax.add, (2, 1), (2, 1), "VALID"),
}


@pytest.mark.parametrize("name", TAILS)
def test_what_follows_the_last_dot_is_in_f32(name):
    plan = as_exact_as_a_tpu(lambda w, x: TAILS[name](x @ w), W, X)
    assert AFTER_THE_DOTS in {op["reason"] for op in plan["host_ops"]} or name == "rows"


@pytest.mark.parametrize("name", ["offset", "saturated", "ids"])
def test_a_value_that_a_dot_reads_too_is_computed_again_for_the_user(name):
    def model(w, x):
        y = TAILS[name](x @ w)
        return y, y[:, -16:] @ w

    as_exact_as_a_tpu(model, W, X)


def test_an_offset_is_exact_in_a_rolling_window_and_after_a_long_sum():
    def roll(w, window, x, position):
        window = lax.dynamic_update_slice(window, TAILS["offset"](x @ w), (position, 0))
        return window, window @ w

    def ensemble(stack, x):
        y = TAILS["offset"](sum(x @ w for w in stack))
        return y, y @ stack[0]

    as_exact_as_a_tpu(roll, W, X, X[:8], np.int32(3))
    as_exact_as_a_tpu(ensemble, STACK, X)


def test_what_lies_between_two_regions_is_in_f32():
    def warp(w, x):  # The whole part of each place picks a row on the host, and its fraction must fit that choice.
        place = 500 + np.arange(64, dtype=np.float32)[:, None] + x @ w
        whole = jnp.floor(place)
        return ((place - whole) + (whole.astype(jnp.int32) - 500 - np.arange(64)[:, None])) @ w

    check(warp, W, X, regions=2, tolerance=2e-3)


EXACT = {
    "relu": jax.nn.relu,
    "relu by where": lambda y: jnp.where(y > 0, y, 0),
    "relu6": jax.nn.relu6,
    "views": lambda y: -y.T[::2].reshape(-1),
    "maximum": lambda y: jnp.abs(y).max(1),
    "max pool": lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID"),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_is_exact_in_f16_stays_on_the_device(name):
    check(lambda w, x: EXACT[name](x @ w), W, X, host_ops=[], tolerance=2e-3)


def test_a_softmax_needs_only_the_logits():
    (region,) = jax_npu.explain(lambda w, x: jax.nn.softmax(x @ w), W, X).to_dict()["regions"]
    assert region["ops"] == {"matmul": 1}


def test_a_bf16_program_leaves_only_its_final_sums_to_the_host():
    w, x = W.astype(jnp.bfloat16), X.astype(jnp.bfloat16)
    assert check(lambda w, x: rms(jax.nn.gelu(x @ w + 1)), w, x, host_ops=[], tolerance=2e-2)["rms_norm"]
    check(lambda w, x: jnp.exp(x @ w + 6).sum(), w, x, host_ops=["convert", "reduce"], tolerance=2e-2)


def residual(stack, x):
    for w in stack:
        x = x + jnp.tanh(rms(x) @ w) @ w.T
    return x


def test_a_residual_stream_stays_on_the_device():
    plan = as_exact_as_a_tpu(lambda stack, x: rms(residual(stack, x)), STACK, X)
    assert plan["regions"][0]["output_bytes"] == 2 * X.nbytes  # The stream, and the last layer's change.


@pytest.mark.parametrize(("layers", "results"), [(3, 3), (8, 1)])
def test_an_input_that_a_stream_returns_keeps_its_digits(layers, results):
    plan = as_exact_as_a_tpu(residual, STACK[:layers], 1000 * X)
    assert plan["regions"][0]["output_bytes"] == results * X.nbytes


def test_an_unrolled_integrator_keeps_every_step():
    def integrate(w, h):
        for _ in range(8):
            h = h + 1e-4 * jnp.tanh(h @ w)
        return h

    as_exact_as_a_tpu(integrate, W, X)


def test_a_training_step_returns_only_logits_gradients_and_statistics():
    def loss(p, x):
        y = x @ p["w"] + p["b"]
        logits = rms((y - (mean := y.mean(0))) * p["gain"]) * p["gain"] @ p["head"]
        return -jax.nn.log_softmax(logits)[:, 0].mean(), mean

    params = {"w": W, "b": normal(16), "gain": 1 + normal(16, scale=0.1), "head": normal(16, 4)}
    plan = jax_npu.explain(jax.value_and_grad(loss, has_aux=True), *on_npu((params, X))).to_dict()
    (region,) = plan["regions"]
    assert region["output_bytes"] < X.nbytes


def test_the_rows_of_a_cache_come_as_attention_reads_them():
    def step(w, cache, x, position):
        cache = lax.dynamic_update_slice(cache, jnp.tanh(x @ w), (position, 0))
        return x @ w @ cache.T, cache

    plan = jax_npu.explain(step, *on_npu((W, X, X[:1], 3))).to_dict()
    assert "tanh" not in {op["op"] for op in plan["host_ops"]}
