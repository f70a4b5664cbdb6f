"""Norms stay on a half-precision device, whatever the size of their rows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import jax_npu
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu

WIDTH = 64
W, X = normal(WIDTH, WIDTH, scale=0.125), normal(8, WIDTH)
PADDED = X * np.array([1, 0, 3e3, 1e-3, 0, 1, 1, 0], np.float32)[:, None]


@pytest.fixture(autouse=True, params=["emulator-fp16", "emulator-fp16-saturating"])
def half_precision(request, monkeypatch, chosen_device):
    monkeypatch.setenv("JAX_NPU_DEVICE", request.param)


def length(y):
    return jnp.linalg.norm(y, axis=-1, keepdims=True)


def squares(y):
    return (y * y).sum(-1, keepdims=True)


def centred(y):
    return y - y.mean(-1, keepdims=True)


def rms_norm(y):
    return y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6)


def layer_norm(y):
    return centred(y) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5)


def from_flax(layer):
    return lambda y: layer.apply({"params": {"scale": np.ones(WIDTH, "f"), "bias": np.zeros(WIDTH, "f")}}, y)


def keras_normalise(y):
    import keras

    return keras.ops.normalize(y)


NORMALISERS = {
    "floor of the length": lambda y: y / jnp.maximum(length(y), 1e-12),
    "clipped length": lambda y: y / jnp.clip(length(y), 1e-6),
    "length plus 1e-8": lambda y: y / (length(y) + 1e-8),
    "length plus 1e-2": lambda y: y * (1 / (1e-2 + length(y))),
    "length without keepdims": lambda y: y / (jnp.linalg.norm(y, axis=-1) + 1e-9)[:, None],
    "sum plus epsilon": lambda y: y * lax.rsqrt(squares(y) + 1e-12),
    "floor of the sum": lambda y: y * lax.rsqrt(jnp.maximum(squares(y), 1e-12)),
    "deviation": lambda y: centred(y) / (y.std(-1, keepdims=True) + 1e-8),
    "floor of the deviation": lambda y: centred(y) / jnp.maximum(y.std(-1, keepdims=True), 1e-8),
    "keras": keras_normalise,
    "flax": from_flax(linen.RMSNorm(epsilon=1e-12)),
    "optax": lambda y: optax.cosine_similarity(y, y[:, ::-1] + y, epsilon=1e-12),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", NORMALISERS)
def test_rows_of_zeros_beside_huge_and_tiny_ones(name):
    check(lambda w, x: into_a_dot(NORMALISERS[name](x @ w)), W, PADDED, host_ops=[], tolerance=1e-2)


def test_without_an_epsilon_a_row_of_zeros_is_nan():
    check(lambda w, x: into_a_dot((y := x @ w) / length(y)), W, PADDED, fallbacks=1)


GUARDED = {
    "mean pooling": lambda y, keep: (y * keep).sum(1) / jnp.clip(keep.sum(1), 1e-9),
    "pooling by a count": lambda y, keep: (y * keep).sum(1) / jnp.maximum((keep > 0).sum(1), 1e-9),
    "a count that is returned": lambda y, keep: ((y * keep).sum(1) / (count := keep.sum(1) + 1e-9), count),
    "sum of magnitudes": lambda y, keep: y / (jnp.abs(y).sum(1, keepdims=True) + 1e-10),
    "inverse of a peak": lambda y, keep: y * (1 / jnp.maximum(jnp.abs(y).max(1, keepdims=True), 1e-12)),
    "inverse root": lambda y, keep: y * lax.rsqrt(jnp.abs(y) + 1e-12),
    "logarithm": lambda y, keep: jnp.log(jnp.abs(y).max(1) + 1e-10),
    "cosine": lambda y, keep: (y * jnp.tanh(y)).sum(1) / jnp.maximum(length(y) * length(jnp.tanh(y)), 1e-8)[:, 0],
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", GUARDED)
def test_an_epsilon_that_would_vanish_is_applied_on_the_host(name):
    x = X * (np.arange(8) % 2)[:, None].astype("f")

    def model(w, x, keep):
        return jax.tree.map(into_a_dot, GUARDED[name](x @ w, keep))

    check(model, W, x, (x > 0).astype("f"), regions=2, tolerance=1e-2)


BLOCKS = {
    "gain": lambda x, y, p: x + rms_norm(y) * p["gain"],
    "one plus gain": lambda x, y, p: x + rms_norm(y) * (1 + p["gain"]),
    "layer norm and bias": lambda x, y, p: x + (layer_norm(y) * p["gain"] + p["bias"]),
    "damped": lambda x, y, p: (x + p["gain"] * rms_norm(y)) * 0.99,
    "converted": lambda x, y, p: x + (rms_norm(y) * p["gain"]).astype(jnp.bfloat16),
}


@pytest.mark.thinned
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_stream_of_large_gains(name, scanned):
    def layer(x, p):
        return BLOCKS[name](x, rms_norm(x) @ p["w"], p), None

    def model(stack, x):
        x = x * WIDTH**0.5
        if scanned:
            return rms_norm(lax.scan(layer, x, stack)[0])
        for index in range(4):
            x, _ = layer(x, jax.tree.map(lambda leaf: leaf[index], stack))  # noqa: B023
        return rms_norm(x)

    gain = np.full((4, WIDTH), 300, np.float32)
    gain[:, :4] = 15000
    w = np.eye(WIDTH, dtype="f") + normal(4, WIDTH, WIDTH, scale=0.02)
    check(model, {"w": w, "gain": gain, "bias": normal(4, WIDTH, scale=100)}, X, tolerance=1e-2)


NORMS = {
    "rms": rms_norm,
    "rms by division": lambda y: y / jnp.sqrt((y**2).mean(-1, keepdims=True) + 1e-6),
    "rms by a power": lambda y: y * (jnp.square(y).mean(-1, keepdims=True) + 1e-6) ** -0.5,
    "layer": layer_norm,
    "layer over the deviation": lambda y: centred(y) / (y.std(-1, keepdims=True) + 1e-6),
    "l2": lambda y: y * lax.rsqrt(jnp.maximum(squares(y), 1e-12)),
    "standardize": jax.nn.standardize,
    "flax rms": from_flax(linen.RMSNorm()),
    "flax layer": from_flax(linen.LayerNorm()),
    "flax group": lambda y: from_flax(linen.GroupNorm(4))(y.reshape(2, 4, WIDTH)).reshape(y.shape),
    "equinox rms": lambda y: jax.vmap(eqx.nn.RMSNorm(WIDTH))(y),
    "equinox layer": lambda y: jax.vmap(eqx.nn.LayerNorm(WIDTH))(y),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", NORMS)
def test_the_gradient_of_a_norm(name):
    def both_ways(p, x, cotangent):
        y, backward = jax.vjp(lambda x: NORMS[name](x @ p["in"]) @ p["out"], x)
        return y, *backward(cotangent)

    massive = np.eye(WIDTH, dtype="f") + W / 8
    massive[:, 3] *= 20
    params = {"in": massive, "out": W}
    jitted, frozen = jax.jit(both_ways), jax_npu.freeze(on_npu(params))
    plan = jax_npu.explain(both_ways, frozen, *on_npu((X, X))).to_dict()
    assert (len(plan["regions"]), plan["offloaded_flops_fraction"]) == (1, 1)
    for scale in (400, 1, 1e-3):
        inputs = X * np.float32(scale), normal(8, WIDTH, seed=1)
        with counting() as grown:
            actual = jax.block_until_ready(jitted(frozen, *on_npu(inputs)))
        assert (grown["device_flops"], grown["host_fallbacks"]) == (plan["total_flops"], 0)
        assert_close(actual, on_cpu(both_ways, params, *inputs), 1e-2)


LOSSES = {
    "integer labels": optax.softmax_cross_entropy_with_integer_labels,
    "one-hot labels": lambda z, labels: optax.softmax_cross_entropy(z, jax.nn.one_hot(labels, z.shape[-1])),
    "log_softmax": lambda z, labels: -jnp.take_along_axis(jax.nn.log_softmax(z), labels[..., None], -1),
    "logsumexp": lambda z, labels: jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[..., None], -1)[..., 0],
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_a_cross_entropy_over_many_classes(name):
    def gradient(w, x, labels):
        return jax.grad(lambda x: LOSSES[name](x @ w, labels).mean() / 256)(x)

    w = normal(8, 8192, scale=0.5) + 1  # The offset cancels only if no small probability is lost.
    check(gradient, w, normal(2, 8, 8), np.arange(16, dtype=np.int32).reshape(2, 8), tolerance=5e-3)


@pytest.mark.thinned
@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: jax.lax.reduce_window(x @ w, -jnp.inf, jax.lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
        lambda w, x: jax.lax.conv_general_dilated(x, w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
    ],
    ids=["pool", "convolution"],
)
@pytest.mark.parametrize("square", [jnp.square, lambda y: jnp.abs(y) ** 2], ids=["square", "abs"])
def test_a_norm_after_a_layer_with_another_layout_holds_no_square(layer, square, monkeypatch):
    def normalised(w, x):
        y = layer(w, x)
        return into_a_dot(y * jax.lax.rsqrt(square(y).mean(-1, keepdims=True) + 1e-6))

    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    assert check(normalised, normal(16, 16), normal(3, 6, 16, scale=500), tolerance=5e-3)["rms_norm"] == 1
