"""DistilGPT2 in plain JAX: a whole sequence at once, or token by token with a cache of keys and values."""

import jax
import jax.numpy as jnp
from jax import lax

from .common import Params, in_order, layer_norm, load_weights, split_heads

NAME = "distilbert/distilgpt2"
HEAD_SIZE = 64
EPSILON = 1e-5

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, (batch, positions, heads, HEAD_SIZE)


def load() -> Params:
    """The weights (353 MB), downloaded on first use."""
    return load_weights(NAME, skip=(".attn.bias",))["transformer"]  # that "bias" is a stored causal mask


def dense(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]  # GPT-2 stores (inputs, outputs), unlike PyTorch's Linear


def queries_keys_values(layer: Params, x: jax.Array) -> list[jax.Array]:
    qkv = dense(layer["attn"]["c_attn"], layer_norm(layer["ln_1"], x, EPSILON))
    return [split_heads(part, HEAD_SIZE) for part in jnp.split(qkv, 3, axis=-1)]


def after_attention(layer: Params, x: jax.Array, attended: jax.Array) -> jax.Array:
    x = x + dense(layer["attn"]["c_proj"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(dense(layer["mlp"]["c_fc"], layer_norm(layer["ln_2"], x, EPSILON)))
    return x + dense(layer["mlp"]["c_proj"], hidden)


def unembed(params: Params, x: jax.Array) -> jax.Array:
    return layer_norm(params["ln_f"], x, EPSILON) @ params["wte"]["weight"].T


def logits(params: Params, ids: jax.Array) -> jax.Array:
    """Logits (batch, tokens, 50257) of the token that follows each of `ids` (batch, tokens)."""
    x = params["wte"]["weight"][ids] + params["wpe"]["weight"][: ids.shape[1]]
    for layer in in_order(params["h"]):
        q, k, v = queries_keys_values(layer, x)
        x = after_attention(layer, x, jax.nn.dot_product_attention(q, k, v, is_causal=True))
    return unembed(params, x)


def empty_cache(params: Params, positions: int, batch: int = 1) -> Cache:
    shape = (batch, positions, params["wte"]["weight"].shape[1] // HEAD_SIZE, HEAD_SIZE)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in params["h"]]


def decode_step(params: Params, cache: Cache, token: jax.Array, position: jax.Array) -> tuple[jax.Array, Cache]:
    """Logits (batch, 50257) of what follows `token` (batch,) at the scalar `position`, and the cache with it added."""
    x = (params["wte"]["weight"][token] + params["wpe"]["weight"][position])[:, None]
    updated = []
    for layer, (keys, values) in zip(in_order(params["h"]), cache, strict=True):
        q, k, v = queries_keys_values(layer, x)
        keys = lax.dynamic_update_slice(keys, k, (0, position, 0, 0))
        values = lax.dynamic_update_slice(values, v, (0, position, 0, 0))
        seen = jnp.arange(keys.shape[1]) <= position
        x = after_attention(layer, x, jax.nn.dot_product_attention(q, keys, values, mask=seen[None, None, None]))
        updated.append((keys, values))
    return unembed(params, x[:, 0]), updated
