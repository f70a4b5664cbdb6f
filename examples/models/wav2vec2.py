"""wav2vec2-base, which turns speech into letters, in plain JAX. It takes no mask, so padding changes its logits."""

import jax
import numpy as np
from jax import lax

from .common import Params, in_order, layer_norm, linear, load_weights, split_heads

NAME = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16_000
STRIDES = (5, 2, 2, 2, 2, 2, 2)
EPSILON = 1e-5


def load() -> Params:
    """The weights (378 MB), downloaded on first use."""
    params = load_weights(NAME)
    positions = params["wav2vec2"]["encoder"]["pos_conv_embed"]["conv"]
    direction, length = positions.pop("weight_v"), positions.pop("weight_g")
    positions["weight"] = direction * length / np.sqrt((direction**2).sum((0, 1)))
    return params.pop("wav2vec2") | params


def over_time(x: jax.Array, epsilon: float) -> jax.Array:
    """Gives x a mean of 0 and a variance of 1 along its last axis."""
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + epsilon)


def gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


def features(params: Params, sound: jax.Array) -> jax.Array:
    x = over_time(sound, 1e-7)[:, None]
    for layer, stride in zip(in_order(params["conv_layers"]), STRIDES, strict=True):
        x = lax.conv(x, layer["conv"]["weight"], [stride], "VALID")
        if norm := layer.get("layer_norm"):
            x = over_time(x, EPSILON) * norm["weight"][:, None] + norm["bias"][:, None]
        x = gelu(x)
    return x.swapaxes(1, 2)


def block(params: Params, x: jax.Array) -> jax.Array:
    attention, mlp = params["attention"], params["feed_forward"]
    attended = jax.nn.dot_product_attention(*(split_heads(linear(attention[f"{name}_proj"], x)) for name in "qkv"))
    x = layer_norm(params["layer_norm"], x + linear(attention["out_proj"], attended.reshape(x.shape)), EPSILON)
    x += linear(mlp["output_dense"], gelu(linear(mlp["intermediate_dense"], x)))
    return layer_norm(params["final_layer_norm"], x, EPSILON)


def logits(params: Params, sound: jax.Array) -> jax.Array:
    """Logits (batch, frames, letters) of sound (batch, samples), with a frame for each 20 ms."""
    projection, encoder = params["feature_projection"], params["encoder"]
    x = layer_norm(projection["layer_norm"], features(params["feature_extractor"], sound), EPSILON)
    x, positions = linear(projection["projection"], x), encoder["pos_conv_embed"]["conv"]
    nearby = lax.conv_general_dilated(
        x, positions["weight"], [1], [(64, 63)], dimension_numbers=("NWC", "OIW", "NWC"), feature_group_count=16
    )
    x = layer_norm(encoder["layer_norm"], x + gelu(nearby + positions["bias"]), EPSILON)
    for layer in in_order(encoder["layers"]):
        x = block(layer, x)
    return linear(params["lm_head"], x)
