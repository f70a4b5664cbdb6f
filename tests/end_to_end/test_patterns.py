"""What the NPU has a fast form of is recognised however it is spelled, and a near miss is computed as written."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax

from support import check, into_a_dot, normal

PARAMS = {"w": normal(16, 16, scale=0.5), "b": normal(16), "gain": 1 + normal(16, scale=0.1)}
X = normal(2, 4, 4, 16)


def flax(layer):
    variables = jax.tree.map(lambda p: p + normal(*p.shape, scale=0.1), layer.init(jax.random.key(0), X))
    return lambda y: layer.apply(variables, y)


def from_keras(layer):
    layer.build(X.shape)
    values = [np.asarray(weight) + normal(*weight.shape, scale=0.1) for weight in layer.trainable_variables]
    return lambda y: layer.stateless_call(values, [], y)[0]


def per_vector(layer):
    return jax.vmap(jax.vmap(jax.vmap(layer)))


def mean(y):
    return y.mean(-1, keepdims=True)


def gelu_tanh(y, cubic=0.044715):
    return 0.5 * y * (1 + jnp.tanh(np.sqrt(2 / np.pi) * (y + cubic * y**3)))


def attend(y, **options):
    return jax.nn.dot_product_attention(y, y[..., ::-1], 2 * y, **options)


def grouped_by_einsum(queries, keys, values):
    scores = jnp.where(np.tri(4, dtype=bool), jnp.einsum("btkgd,bskd->bkgts", queries, keys) / 4, -jnp.inf)
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(scores), values)


SPELLINGS = {
    "layer_norm": {
        "flax": flax(nn.LayerNorm()),
        "flax-two-pass": flax(nn.LayerNorm(use_fast_variance=False)),
        "equinox": per_vector(eqx.nn.LayerNorm(16)),
        "keras": from_keras(keras.layers.LayerNormalization()),
        "flax-after-pooling": lambda y: flax(nn.LayerNorm())(y.mean((1, 2))),
        "standardize": jax.nn.standardize,
        "unbiased": lambda y: PARAMS["gain"] * (y - mean(y)) / jnp.sqrt(y.var(-1, ddof=1, keepdims=True) + 1e-5),
        "flax-groups": flax(nn.GroupNorm(4)),
        "flax-groups-no-batch": lambda y: nn.GroupNorm(4, use_bias=False, use_scale=False).apply(
            {}, y.reshape(1, 32, 16)[0][None]
        )[0],
        "equinox-groups": lambda y: jax.vmap(eqx.nn.GroupNorm(4, 16))(y.transpose(0, 3, 1, 2)),
        "keras-groups": from_keras(keras.layers.GroupNormalization(4)),
    },
    "rms_norm": {
        "flax": flax(nn.RMSNorm()),
        "equinox": per_vector(eqx.nn.RMSNorm(16)),
        "power": lambda y: y * (mean(y**2) + 1e-6) ** -0.5,
        "sum": lambda y: y / jnp.sqrt((y * y).sum(-1, keepdims=True) + 1e-6),
    },
    "softmax": {
        "jax": jax.nn.softmax,
        "axis": lambda y: jax.nn.softmax(y, 1),
        "by-hand": lambda y: (e := jnp.exp(y - y.max(-1, keepdims=True))) * (1 / e.sum(-1, keepdims=True)),
    },
    "log_softmax": {"jax": jax.nn.log_softmax, "logsumexp": lambda y: y - jax.nn.logsumexp(y, -1, keepdims=True)},
    "gelu": {
        "tanh": jax.nn.gelu,
        "exact": lambda y: jax.nn.gelu(y, approximate=False),
        "erf": lambda y: y * 0.5 * (1 + lax.erf(y / np.sqrt(2))),
        "by-hand": gelu_tanh,
    },
    "swish": {
        "jax": jax.nn.silu,
        "by-hand": lambda y: y / (1 + jnp.exp(-y)),
        "quick": lambda y: y * jax.nn.sigmoid(1.702 * y),
    },
    "sigmoid": {"jax": jax.nn.sigmoid, "tanh": lambda y: 0.5 * jnp.tanh(y / 2) + 0.5},
    "relu": {"where": lambda y: jnp.where(y > 0, y, 0), "product": lambda y: y * (y > 0)},
    "clamp": {"jax": jax.nn.relu6, "clip": lambda y: jnp.clip(y, 0, 6)},
    "hswish": {"jax": jax.nn.hard_swish, "by-hand": lambda y: y * jnp.clip(y + 3, 0, 6) / 6},
    "hsigmoid": {"jax": jax.nn.hard_sigmoid},
    "leaky_relu": {"jax": jax.nn.leaky_relu, "maximum": lambda y: jnp.maximum(y, 0.2 * y)},
    "elu": {"jax": jax.nn.elu},
    "softplus": {"jax": jax.nn.softplus},
    "attention": {
        "jax": attend,
        "causal": lambda y: attend(y, is_causal=True),
        "flax": lambda y: nn.dot_product_attention(y, y[..., ::-1], 2 * y, mask=np.tri(4, dtype=bool)),
        "grouped": lambda y: jax.nn.dot_product_attention(y, *jnp.split(y, 2, 2), is_causal=True),
        "one-group": lambda y: jax.nn.dot_product_attention(y, y[:, :, :1], y[:, :, 1:2], is_causal=True),
        "einsum": lambda y: grouped_by_einsum(y.reshape(2, 4, 2, 2, 16), *jnp.split(y, 2, 2)),
        "repeated": lambda y: jax.nn.dot_product_attention(y, *(h.repeat(2, 2) for h in jnp.split(y, 2, 2))),
    },
    "average_pool": {"flax": lambda y: nn.avg_pool(y, (2, 2), (2, 2))},
    "upsample": {
        "resize": lambda y: jax.image.resize(y, (2, 8, 8, 16), "nearest"),
        "repeat": lambda y: jax.nn.relu(y.repeat(2, 1).repeat(3, 2)),
    },
    "transposed_convolution": {"flax": flax(nn.ConvTranspose(8, (3, 3), (2, 2)))},
}
SPELLED_OUT = {"exp", "erf", "tanh", "sqrt", "divide", "select", "maximum", "minimum", "broadcast", "log", "take"}

NEAR_MISSES = {
    "layer_norm": {
        "epsilon-outside": lambda y: (y - mean(y)) / (y.std(-1, keepdims=True) + 1e-3),
        "other-axis": lambda y: (y - y.mean(1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5),
        "other-mean": lambda y: (y - mean(2 * y)) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5),
        "other-groups": lambda y: (
            (y - jnp.tile((g := y.reshape(2, 16, 4, 4)).mean((1, 3)), 4)[:, None, None])
            * lax.rsqrt(g.var((1, 3)).repeat(4, 1)[:, None, None] + 1e-5)
        ),
    },
    "rms_norm": {"fourth-power": lambda y: y * lax.rsqrt(mean(y * y * y * y[::-1] * y[::-1] * y) + 1e-6)},
    "softmax": {
        "other-axis": lambda y: (e := jnp.exp(y - y.max(-1, keepdims=True))) / e.sum(1, keepdims=True),
        "plus-one": lambda y: (e := jnp.exp(y - y.max(-1, keepdims=True))) / (1 + e.sum(-1, keepdims=True)),
    },
    "log_softmax": {"unshifted": lambda y: y - jnp.log(jnp.exp(y - y.max(-1, keepdims=True)).sum(-1, keepdims=True))},
    "gelu": {"coefficient": lambda y: gelu_tanh(y, 0.045)},
    "swish": {"other-gate": lambda y: y * jax.nn.sigmoid(y[::-1])},
    "sigmoid": {"two": lambda y: 1 / (2.5 + jnp.exp(-y))},
    "relu": {"threshold": lambda y: jnp.where(y > 0.01, y, 0)},
    "clamp": {"five": lambda y: jnp.clip(y, 0, 5.9)},
    "hswish": {"keras-2": lambda y: y * jnp.clip(0.2 * y + 0.5, 0, 1)},
    "hsigmoid": {"keras-2": lambda y: jnp.clip(0.2 * y + 0.5, 0, 1)},
    "leaky_relu": {"shifted": lambda y: jnp.where(y > 0.5, y, 0.1 * y)},
    "elu": {"alpha": lambda y: jax.nn.elu(y, 0.9)},
    "softplus": {"two": lambda y: jnp.log(2 + jnp.exp(y))},
    "attention": {
        "over-queries": lambda y: jax.nn.softmax(y @ y.swapaxes(2, 3) / 16, 2) @ y,
        "transposed-weights": lambda y: jax.nn.softmax(y @ y.swapaxes(2, 3) / 16).swapaxes(2, 3) @ y,
    },
    "upsample": {
        "tile": lambda y: jnp.tile(y, (1, 2, 1, 1)),
        "uneven": lambda y: jax.image.resize(y, (2, 6, 4, 16), "nearest"),
    },
}


def each(table):
    cases = [pytest.param(op, f, id=f"{op}-{name}") for op, by_name in table.items() for name, f in by_name.items()]
    return pytest.mark.parametrize(("op", "function"), cases)


def between_dots(function):
    return lambda p, x: into_a_dot(function(x @ p["w"] + p["b"]))


@each(SPELLINGS)
def test_is_recognised(op, function):
    nodes = check(between_dots(function), PARAMS, X, host_ops=[])
    if function in map(SPELLINGS["attention"].get, ("grouped", "one-group", "einsum", "repeated")):
        assert nodes.pop("broadcast") == 2  # The last passes repeat the shared keys and values for each head.
    assert nodes[op] and not SPELLED_OUT & set(nodes), nodes


@each(NEAR_MISSES)
def test_a_near_miss_is_computed_as_written(op, function):
    assert not check(between_dots(function), PARAMS, X, host_ops=[])[op]


@pytest.mark.parametrize(("stride", "op"), [(8, "matmul"), (7, "convolution")])
def test_patches_are_embedded_by_a_matmul_unless_they_overlap(stride, op):
    model, image = nn.Conv(16, (8, 8), (stride, stride)), normal(2, 16, 24, 3)
    nodes = check(lambda p, x: into_a_dot(model.apply(p, x)), model.init(jax.random.key(0), image), image, host_ops=[])
    nodes["matmul"] -= 1  # The last dot.
    assert (nodes[op], nodes["matmul"] + nodes["convolution"]) == (1, 1)
