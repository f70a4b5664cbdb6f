"""A backward pass keeps its range on a half-precision device, with no call by the user and no further compile."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jax_npu.runtime.guard.comparison import relative_error
from support import assert_a_cache_hit_is_exact, counting, normal, on_npu

PARAMS = {"w": normal(16, 16, scale=0.25), "b": normal(16, scale=0.1), "head": normal(16, 8, scale=0.25)}
X, Y, LABELS = normal(32, 16), normal(32, 8), np.arange(32) % 8


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16-saturating")


def layer(p, x):
    return jnp.tanh(x @ p["w"] + p["b"])


def assert_right_on_the_device(function, calls, expected=None, regions=1):
    """Returns how the counters grew in each call."""
    jitted, params, counts = jax.jit(function), on_npu(PARAMS), []
    for arguments in calls:
        with counting() as grown:
            actual = jax.device_get(jitted(params, *on_npu(arguments)))
        assert grown["device_flops"] and not grown["host_fallbacks"], arguments[-1]
        errors = jax.tree.map(relative_error, actual, jax.device_get((expected or jitted)(PARAMS, *arguments)))
        assert max(jax.tree.leaves(errors)) < 0.01, arguments[-1]
        counts.append(grown)
    assert sum(grown["device_compiles"] for grown in counts) == regions
    return counts


def convolved(p, x):
    image = lax.conv(x.reshape(2, 1, 16, 16), p["w"][:4, :9].reshape(4, 1, 3, 3), (1, 1), "SAME")
    return lax.reduce_window(jnp.tanh(image), 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").reshape(x.shape)


BODIES = {  # Each, and how many regions its gradient has.
    "layer": (layer, 1),
    "norm": (lambda p, x: jax.nn.standardize(layer(p, x)) + x, 1),
    "attention": (lambda p, x: jax.nn.softmax(layer(p, x) @ x.T) @ x, 1),
    "convolution": (convolved, 1),
    "scan": (lambda p, x: lax.scan(lambda h, _: (layer(p, h), None), x, length=3)[0], 3),
    "sorted": (lambda p, x: layer(p, jnp.cumsum(layer(p, x), 0) / 4), 3),
}


@pytest.mark.parametrize("name", BODIES)
def test_any_weight_of_the_loss_gives_right_gradients(name, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
    body, regions = BODIES[name]
    gradient = jax.grad(lambda p, x, weight: weight * ((body(p, x) @ p["head"] - Y) ** 2).mean())
    assert_right_on_the_device(gradient, [(X, np.float32(weight)) for weight in (1, 1e-12, 1e12)], regions=regions)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_regression_with_an_offset_keeps_its_residuals(sign):
    def loss(p, x, y):
        prediction = layer(p, x) @ p["head"] + 300
        return ((prediction - y if sign > 0 else y - prediction) ** 2).mean()

    assert_right_on_the_device(jax.grad(loss), [(X, 300 + Y)])


def test_a_tiny_gradient_among_many_larger_ones_is_not_lost():
    gradient = jax.jit(
        jax.grad(lambda ws: sum(10.0 ** (-10 * (i == 0)) * jnp.tanh(X @ w).sum() for i, w in enumerate(ws)))
    )
    weights = list(normal(8, 16, 16, scale=0.25))
    with counting() as grown:
        actual = np.asarray(gradient(on_npu(weights))[0])
    assert grown["region_calls"] and relative_error(actual, np.asarray(gradient(weights)[0])) < 0.02


def test_a_cotangent_may_be_an_argument():
    def pull_back(p, x, cotangent):
        return jax.vjp(lambda p: layer(p, x) @ p["head"], p)[1](cotangent)

    assert_right_on_the_device(pull_back, [(X, Y * np.float32(scale)) for scale in (1, 1e-9, 1e6)])


LOSSES = {
    "integer labels": lambda z: optax.softmax_cross_entropy_with_integer_labels(z, LABELS).mean(),
    "one-hot labels": lambda z: optax.softmax_cross_entropy(z, jax.nn.one_hot(LABELS, 8)).sum(),
    "log_softmax": lambda z: -jnp.take_along_axis(jax.nn.log_softmax(z), jnp.asarray(LABELS[:, None]), 1).mean(),
    "logsumexp": lambda z: (jax.nn.logsumexp(z, 1) - (z * np.eye(8)[LABELS]).sum(1)).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_converged_classifier_keeps_its_gradient(name):
    def gradient(p, x, margin):
        return jax.grad(lambda p: LOSSES[name](layer(p, x) @ p["head"] + margin * np.eye(8, dtype="f")[LABELS]))(p)

    def in_f64(*args):  # f32 has lost the difference from 1 as well.
        with jax.enable_x64():
            return jax.jit(gradient)(*jax.tree.map(np.float64, args))

    assert_right_on_the_device(gradient, [(X, np.float32(margin)) for margin in (0, 8, 15, 0)], in_f64)


def test_a_steady_step_is_one_launch_and_is_not_checked_again():
    def loss(p, x, mask):
        return (
            optax.softmax_cross_entropy_with_integer_labels(layer(p, x) @ p["head"], LABELS) * mask
        ).sum() / mask.sum()

    counts = assert_right_on_the_device(jax.grad(loss), [(X, np.arange(32) < n) for n in (20, 32, 9, 27, 12)])
    assert [(grown["region_calls"], grown["host_checks"]) for grown in counts[1:]] == [(1, 0)] * 4


def test_training_to_convergence_stays_on_the_device_and_is_rarely_checked():
    adam = optax.adam(0.1)

    @jax.jit
    def step(p, state, x):
        loss, gradients = jax.value_and_grad(lambda p: LOSSES["integer labels"](layer(p, x) @ p["head"]))(p)
        changes, state = adam.update(gradients, state)
        return optax.apply_updates(p, changes), state, loss

    (params, state, x), counts = on_npu((PARAMS, adam.init(PARAMS), X)), []
    for _ in range(100):
        with counting() as grown:
            params, state, loss = step(params, state, x)
        counts.append(grown)
    assert loss < 1e-3 and all(grown["device_flops"] and not grown["host_fallbacks"] for grown in counts)
    assert sum(grown["host_checks"] for grown in counts[20:]) <= 10


def test_a_scaled_region_comes_from_the_cache_as_it_was(cache_folder):
    gradient = jax.grad(lambda p, x: 1e-9 * (layer(p, x) @ p["head"]).sum())
    actual = assert_a_cache_hit_is_exact(gradient, *on_npu((PARAMS, X)))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, jax.device_get(gradient(PARAMS, X))))) < 0.01
