"""The encoder of FLAN-T5 in plain JAX. Its activations grow far beyond the range of half precision."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from .common import Params, in_order, linear, load_weights, split_heads

NAME = "google/flan-t5-small"
MAX_DISTANCE = 128


def load(name: str = NAME) -> Params:
    """The encoder's weights, downloaded on first use (with the decoder's: 308 MB for the small model)."""
    return load_weights(name, skip=("decoder", "lm_head", "embed_tokens"))


def rms_norm(params: Params, x: jax.Array) -> jax.Array:
    return params["weight"] * (x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6))


def position_bias(table: jax.Array, tokens: int) -> jax.Array:
    """The bias (heads, tokens, tokens) for each offset. Near offsets have a row of `table` each; far ones share."""
    per_side = len(table) // 2
    exact = per_side // 2
    offset = jnp.arange(tokens)[None, :] - jnp.arange(tokens)[:, None]
    distance = jnp.abs(offset)
    far = exact + (jnp.log(distance / exact) / math.log(MAX_DISTANCE / exact) * (per_side - exact)).astype(jnp.int32)
    bucket = (offset > 0) * per_side + jnp.where(distance < exact, distance, jnp.minimum(far, per_side - 1))
    return jnp.take(table, bucket, axis=0).transpose(2, 0, 1)


def attention(params: Params, x: jax.Array, bias: jax.Array) -> jax.Array:
    q, k, v = (split_heads(linear(params[name], x)) for name in "qkv")
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias)  # T5 does not scale its scores
    return linear(params["o"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*x.shape[:2], -1))


def feed_forward(params: Params, x: jax.Array) -> jax.Array:
    return linear(params["wo"], jax.nn.gelu(linear(params["wi_0"], x)) * linear(params["wi_1"], x))


def encode(params: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Hidden states (batch, tokens, features) of token ids (batch, tokens). `mask` is 1 at a token and 0 at padding."""
    blocks = [in_order(block["layer"]) for block in in_order(params["encoder"]["block"])]
    x = jnp.take(params["shared"]["weight"], ids, axis=0)

    table = blocks[0][0]["SelfAttention"]["relative_attention_bias"]["weight"]  # all blocks use the first one's
    bias = position_bias(table, ids.shape[1]) + (1 - mask[:, None, None, :].astype(x.dtype)) * jnp.finfo(x.dtype).min
    for first, second in blocks:
        x = x + attention(first["SelfAttention"], rms_norm(first["layer_norm"], x), bias)
        x = x + feed_forward(second["DenseReluDense"], rms_norm(second["layer_norm"], x))
    return rms_norm(params["encoder"]["final_layer_norm"], x)
