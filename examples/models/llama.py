"""SmolLM2-135M-Instruct, a Llama, in plain JAX: a whole sequence at once, or in steps with a cache of keys and values.

It computes in the type of its weights, which the checkpoint stores in bf16.
"""

import jax
import jax.numpy as jnp
from jax import lax

from .common import Params, in_order, linear, load_weights, split_heads

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_SIZE = 64
EPSILON = 1e-5
ROTARY_BASE = 100_000.0

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, (batch, positions, key heads, HEAD_SIZE)


def load() -> Params:
    """The weights (269 MB), downloaded on first use."""
    return load_weights(NAME)["model"]


def rms_norm(params: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normalised = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON)
    return normalised.astype(x.dtype) * params["weight"]


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary embedding of x (batch, tokens, heads, HEAD_SIZE), whose tokens are at `positions` (tokens,)."""
    angles = positions[:, None, None] * ROTARY_BASE ** (-jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def queries_keys_values(layer: Params, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = rms_norm(layer["input_layernorm"], x)
    q, k, v = (split_heads(linear(layer["self_attn"][name], x), HEAD_SIZE) for name in ("q_proj", "k_proj", "v_proj"))
    return rotate(q, positions), rotate(k, positions), v


def after_attention(layer: Params, x: jax.Array, attended: jax.Array) -> jax.Array:
    x = x + linear(layer["self_attn"]["o_proj"], attended.reshape(x.shape))
    mlp, h = layer["mlp"], rms_norm(layer["post_attention_layernorm"], x)
    return x + linear(mlp["down_proj"], jax.nn.silu(linear(mlp["gate_proj"], h)) * linear(mlp["up_proj"], h))


def unembed(params: Params, x: jax.Array) -> jax.Array:
    return rms_norm(params["norm"], x) @ params["embed_tokens"]["weight"].T


def logits(params: Params, ids: jax.Array) -> jax.Array:
    """Logits (batch, tokens, 49152) of the token that follows each of `ids` (batch, tokens)."""
    x = params["embed_tokens"]["weight"][ids]
    for layer in in_order(params["layers"]):
        q, k, v = queries_keys_values(layer, x, jnp.arange(ids.shape[1]))
        x = after_attention(layer, x, jax.nn.dot_product_attention(q, k, v, is_causal=True))
    return unembed(params, x)


def empty_cache(params: Params, positions: int, batch: int = 1) -> Cache:
    weight = params["layers"]["0"]["self_attn"]["k_proj"]["weight"]
    shape = (batch, positions, weight.shape[0] // HEAD_SIZE, HEAD_SIZE)
    return [(jnp.zeros(shape, weight.dtype), jnp.zeros(shape, weight.dtype)) for _ in params["layers"]]


def step(params: Params, cache: Cache, ids: jax.Array, position: jax.Array) -> tuple[jax.Array, Cache]:
    """Logits (batch, 49152) of what follows `ids` (batch, tokens), and the cache with them added.

    `ids` is a prompt or one token, and starts at the scalar `position`.
    """
    x = params["embed_tokens"]["weight"][ids]
    positions = position + jnp.arange(ids.shape[1])
    updated = []
    for layer, (keys, values) in zip(in_order(params["layers"]), cache, strict=True):
        q, k, v = queries_keys_values(layer, x, positions)
        keys = lax.dynamic_update_slice(keys, k, (0, position, 0, 0))
        values = lax.dynamic_update_slice(values, v, (0, position, 0, 0))
        seen = jnp.arange(keys.shape[1]) <= positions[:, None]
        x = after_attention(layer, x, jax.nn.dot_product_attention(q, keys, values, mask=seen[None, None]))
        updated.append((keys, values))
    return unembed(params, x[:, -1]), updated
