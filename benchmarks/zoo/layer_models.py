"""Haiku's networks, and models made of the layers of Flax NNX and Equinox."""

from typing import Any

import jax
import numpy as np

from zoo.catalogue import Model, entry, floats, from_init, images, random_weights


@entry("Haiku")
def resnet18() -> Model:
    import haiku as hk

    network = hk.transform_with_state(lambda x, training: hk.nets.ResNet18(100)(x, training))
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), np.zeros((1, 96, 96, 3), np.float32), True))
    weights, state = random_weights(shapes)
    for name in state:
        state[name]["average"] += name.endswith("var_ema")
    return Model(lambda weights, x: network.apply(*weights, None, x, False)[0], (weights, state), (images(1, 96),))


@entry("Haiku", choice=True)
def vq_vae() -> Model:
    import haiku as hk

    def forward(x: jax.Array) -> jax.Array:
        encoder: list[Any] = [hk.Conv2D(64, 4, 2), jax.nn.relu, hk.Conv2D(128, 4, 2), jax.nn.relu, hk.Conv2D(64, 3)]
        decoder: list[Any] = [
            hk.Conv2D(128, 3),
            jax.nn.relu,
            hk.Conv2DTranspose(64, 4, 2),
            jax.nn.relu,
            hk.Conv2DTranspose(3, 4, 2),
        ]
        codes = hk.nets.VectorQuantizer(64, 256, 0.25)(hk.Sequential(encoder)(x), is_training=False)
        return hk.Sequential(decoder)(codes["quantize"])

    network = hk.without_apply_rng(hk.transform(forward))
    return from_init(network, floats(1, 96, 96, 3), gain=1.4)


@entry("Flax NNX")
def mlp_mixer() -> Model:
    from flax import nnx

    def mlp(size: int, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.Sequential(nnx.Linear(size, 512, rngs=rngs), nnx.gelu, nnx.Linear(512, size, rngs=rngs))

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.token_norm, self.tokens = nnx.LayerNorm(256, rngs=rngs), mlp(64, rngs)
            self.channel_norm, self.channels = nnx.LayerNorm(256, rngs=rngs), mlp(256, rngs)

        def __call__(self, x: jax.Array) -> jax.Array:
            x = x + self.tokens(self.token_norm(x).mT).mT
            return x + self.channels(self.channel_norm(x))

    def build() -> nnx.Module:
        rngs = nnx.Rngs(0)
        patches = nnx.Conv(3, 256, (16, 16), 16, rngs=rngs), lambda x: x.reshape(-1, 64, 256)
        return nnx.Sequential(*patches, Block(rngs), Block(rngs), lambda x: x.mean(1), nnx.Linear(256, 100, rngs=rngs))

    graph, state = nnx.split(nnx.eval_shape(build))
    weights = random_weights(nnx.to_pure_dict(state))
    return Model(lambda weights, x: nnx.merge(graph, weights)(x), weights, (images(1, 128),))


@entry("Equinox")
def rotary_encoder() -> Model:
    import equinox as eqx

    keys = jax.random.split(jax.random.key(0), (2, 2))
    blocks = [
        (
            eqx.nn.RMSNorm(256),
            eqx.nn.MultiheadAttention(4, 256, key=a),
            eqx.nn.MLP(256, 256, 1024, 1, jax.nn.silu, key=b),
        )
        for a, b in keys
    ]
    weights, rest = eqx.partition(blocks, eqx.is_array)
    rotate = jax.vmap(eqx.nn.RotaryPositionalEmbedding(64), 1, 1)

    def apply(weights: Any, x: jax.Array) -> jax.Array:
        for norm, attention, mlp in eqx.combine(weights, rest):
            y = jax.vmap(norm)(x)
            x = x + attention(y, y, y, process_heads=lambda q, k, v: (rotate(q), rotate(k), v))
            x = x + jax.vmap(mlp)(jax.vmap(norm)(x))
        return x

    return Model(apply, weights, (floats(64, 256),))
