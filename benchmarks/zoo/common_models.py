"""Models that people write themselves, as they usually write them, with Flax Linen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.scipy.ndimage import map_coordinates

from zoo.catalogue import Input, Model, entry, floats, from_init, images, integers


class _Module(nn.Module):
    forward: Callable[..., jax.Array]

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.forward(*inputs)


def _model(forward: Callable[..., jax.Array], *inputs: Input) -> Model:
    return from_init(_Module(forward), *inputs, gain=1.3)


def _conv(x: jax.Array, features: int, stride: int = 1) -> jax.Array:
    return nn.relu(nn.Conv(features, (3, 3), stride)(x))


def _doubled(x: jax.Array, method: str) -> jax.Array:
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), method)


@entry("common")
def unet() -> Model:
    def forward(x: jax.Array) -> jax.Array:
        skips = []
        for features in (32, 64):
            skips.append(_conv(_conv(x, features), features))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = _conv(x, 128)
        for skip in reversed(skips):
            x = _conv(jnp.concatenate([_doubled(x, "bilinear"), skip], -1), skip.shape[-1])
        return nn.Conv(4, (1, 1))(x)

    return _model(forward, images(1, 64))


@entry("common")
def super_resolution() -> Model:
    def forward(x: jax.Array) -> jax.Array:
        features = _conv(_conv(x, 48), 48)
        return _doubled(x, "bicubic") + nn.Conv(3, (3, 3))(_conv(_doubled(features, "bicubic"), 32))

    return _model(forward, images(1, 64))


@entry("common")
def style_transfer() -> Model:
    def layer(x: jax.Array, features: int, stride: int = 1) -> jax.Array:
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        return nn.InstanceNorm()(nn.Conv(features, (3, 3), stride, "VALID")(padded))

    def forward(x: jax.Array) -> jax.Array:
        x = nn.relu(layer(nn.relu(layer(x, 32)), 64, 2))
        x = x + layer(nn.relu(layer(x, 64)), 64)
        return jnp.tanh(nn.Conv(3, (3, 3))(nn.relu(layer(_doubled(x, "nearest"), 32))))

    return _model(forward, images(1, 64))


@entry("common")
def optical_flow() -> Model:
    def warp(features: jax.Array, flow: jax.Array) -> jax.Array:
        places = list(jnp.indices(flow.shape[:2]) + jnp.moveaxis(flow, -1, 0))
        return jax.vmap(lambda plane: map_coordinates(plane, places, order=1, mode="nearest"), -1, -1)(features)

    def flow_between(first: jax.Array, second: jax.Array) -> jax.Array:
        return nn.Conv(2, (3, 3))(_conv(jnp.concatenate([first, second], -1), 64))

    def forward(first: jax.Array, second: jax.Array) -> jax.Array:
        encoder = nn.Sequential([nn.Conv(32, (3, 3), 2), nn.relu, nn.Conv(32, (3, 3)), nn.relu])
        first, second = encoder(first), encoder(second)
        flow = flow_between(first, second)
        return flow + flow_between(first, jax.vmap(warp)(second, flow))

    return _model(forward, images(1, 128), images(1, 128))


@entry("common", choice=True)
def mixture_of_experts() -> Model:
    def forward(x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = x + nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            y = nn.LayerNorm()(x)
            scores, chosen = jax.lax.top_k(nn.Dense(4)(y), 2)
            gates = (nn.softmax(scores)[..., None] * jax.nn.one_hot(chosen, 4)).sum(-2)
            experts = jnp.stack([nn.Dense(256)(nn.gelu(nn.Dense(512)(y))) for _ in range(4)], -1)
            x = x + jnp.einsum("btde,bte->btd", experts, gates)
        return x

    return _model(forward, floats(1, 128, 256))


@entry("common")
def graph_network() -> Model:
    def forward(nodes: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        for _ in range(2):
            messages = nn.relu(nn.Dense(256)(jnp.concatenate([nodes[senders], nodes[receivers]], -1)))
            received = jax.ops.segment_sum(messages, receivers, len(nodes))
            nodes = nn.LayerNorm()(nodes + nn.Dense(256)(received))
        return nodes

    return _model(forward, floats(1024, 256), integers(2048, below=1024), integers(2048, below=1024))


@entry("common")
def nerf() -> Model:
    def forward(points: jax.Array) -> jax.Array:
        angles = (points[..., None] * 2.0 ** jnp.arange(6)).reshape(*points.shape[:2], -1)
        x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        for _ in range(4):
            x = nn.relu(nn.Dense(128)(x))
        opacity = 1 - jnp.exp(-0.1 * nn.softplus(nn.Dense(1)(x)))
        return (opacity * jnp.cumprod(1 - opacity, 1) * nn.sigmoid(nn.Dense(3)(x))).sum(1)

    return _model(forward, floats(128, 32, 3))


@entry("common")
def cnn_training() -> Model:
    def forward(x: jax.Array) -> jax.Array:
        for features in (32, 64):
            x = nn.max_pool(_conv(x, features), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))

    network = _model(forward, images(32, 32))

    def loss_of(weights: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, x), labels).mean()

    def step(weights: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, labels)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients), loss

    return Model(step, network.weights, (*network.inputs, integers(32, below=10)), trains=True)
