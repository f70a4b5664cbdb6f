"""Stacks of layers, recurrent networks and decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.rewrites import loops
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu

STACK = {"w": normal(3, 16, 16, scale=0.25), "b": normal(3, 16)}
X = normal(4, 16)


def scanned(params, x):
    return lax.scan(lambda h, p: (h + jnp.tanh(h @ p["w"] + p["b"]), None), x, params)[0]


def indexed(params, x):
    return lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ params["w"][i] + params["b"][i]), x)


@pytest.mark.parametrize("function", [scanned, indexed])
def test_a_stack_of_layers_is_unrolled_and_bound(function):
    def model(params, x):
        return into_a_dot(function(params, x))

    assert check(model, STACK, X, host_ops=[])["matmul"] == 3 + 1
    assert jax_npu.explain(model, STACK, X).to_dict()["regions"][0]["input_bytes"] == X.nbytes


def recurrence(h, row):
    return 0.9 * h + row[:, None] * row, (h @ row).sum()


def sgd(w, batch):
    return w - 0.01 * jax.grad(lambda w: jnp.tanh(batch @ w).sum())(w), None


OVER_TIME = {
    "vectors": (lambda w, xs: lax.scan(recurrence, w, xs[:, 0]), 5),
    "projected": (lambda w, xs: lax.scan(lambda h, y: (jnp.tanh(h @ y.T @ y / 16), None), xs[0], xs @ w), 5),
    "for-each-sample": (
        lambda w, xs: lax.scan(lambda h, y: (h * jnp.einsum("bd,bd->b", h, y)[:, None] / 16, None), xs[0], xs),
        5,
    ),
    "minibatches": (lambda w, xs: lax.scan(sgd, w, xs), 5),
    "many-matrices": (lambda w, xs: lax.scan(lambda h, a: (jnp.tanh(h @ a / 4), None), w[0, :4], xs[..., :4]), 200),
}


@pytest.mark.parametrize("name", OVER_TIME)
def test_a_scan_over_time_or_data_keeps_its_loop(name):
    function, steps = OVER_TIME[name]
    args = STACK["w"][0], normal(steps, 4, 16)
    assert steps in [region["calls"] for region in jax_npu.explain(function, *args).to_dict()["regions"]]
    with counting() as grown:
        actual = jax.jit(function)(*on_npu(args))
    assert grown["region_calls"] >= steps
    assert_close(actual, on_cpu(function, *args), 2e-2)


def test_a_stack_beyond_the_budget_keeps_its_loop(monkeypatch):
    monkeypatch.setattr(loops, "UNROLL_BUDGET", 10)
    assert check(scanned, STACK, X)["matmul"] == 1


def test_the_gradient_of_a_stack():
    check(jax.grad(lambda params, x: scanned(params, x).sum()), STACK, X)


def test_a_recurrent_network_keeps_its_loop():
    def recur(p, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ p["w"][0] + x @ p["w"][1]),) * 2, xs[0], xs)[1]

    check(recur, STACK, normal(5, 4, 16), regions=2)
    regions = jax_npu.explain(recur, STACK, normal(5, 4, 16)).to_dict()["regions"]
    assert [region["calls"] for region in regions] == [1, 5]


def attend(x, keys, values, position):
    weights = jax.nn.softmax(jnp.where(jnp.arange(32) <= position, jnp.einsum("bd,bkd->bk", x, keys) / 4, -jnp.inf))
    return x + jnp.einsum("bk,bkd->bd", weights, values)


def by_slices(params, cache, x, position):
    cache = list(cache)
    for layer in range(3):
        cache[layer] = lax.dynamic_update_slice(cache[layer], (x @ params["w"][layer])[:, None], (0, position, 0))
        x = attend(x, cache[layer], cache[layer], position)
    return into_a_dot(x), cache


def by_index(params, cache, x, position):
    for layer in range(3):
        cache = cache.at[layer, :, position].set(x @ params["w"][layer])
        x = attend(x, cache[layer], cache[layer], position)
    return into_a_dot(x), cache


@pytest.mark.parametrize("step", [by_slices, by_index])
def test_decoding_compiles_once_and_copies_the_cache_only_in(step):
    def decode(params, cache):
        jitted, outputs = jax.jit(step, donate_argnums=1), []
        for position in range(8):
            output, cache = jitted(params, cache, normal(4, 16, seed=position), position)
            outputs.append((output, [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(cache)]))
        return [output for output, _ in outputs], cache, [addresses for _, addresses in outputs]

    empty = np.zeros((3, 4, 32, 16), np.float32)
    cache = list(empty) if step is by_slices else empty
    frozen = jax_npu.freeze(STACK)
    (region,) = jax_npu.explain(jax.jit(step, donate_argnums=1), frozen, cache, X, 0).to_dict()["regions"]
    assert region["output_bytes"] == 4 * X.nbytes
    assert "update" not in region["ops"]
    assert region["input_bytes"] < 1.1 * empty.nbytes

    with counting() as grown:
        *actual, addresses = decode(frozen, on_npu(cache))
    assert (grown["device_compiles"], grown["region_calls"], grown["host_fallbacks"]) == (1, 8, 0)
    assert addresses[1] == addresses[-1]
    assert_close(actual, decode(STACK, jax.device_put(cache))[:2])
