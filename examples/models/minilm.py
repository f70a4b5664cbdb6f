"""all-MiniLM-L6-v2, a six-layer BERT that embeds sentences, in plain JAX."""

import math

import jax
import jax.numpy as jnp

from .common import Params, in_order, layer_norm, linear, load_weights, split_heads

NAME = "sentence-transformers/all-MiniLM-L6-v2"
HEAD_SIZE = 32
EPSILON = 1e-12


def load() -> Params:
    """The weights (90 MB), downloaded on first use."""
    return load_weights(NAME, skip=("pooler", "position_ids"))


def attention(params: Params, x: jax.Array, bias: jax.Array) -> jax.Array:
    q, k, v = (split_heads(linear(params[name], x), HEAD_SIZE).swapaxes(1, 2) for name in ("query", "key", "value"))
    weights = jax.nn.softmax(q @ k.swapaxes(2, 3) / math.sqrt(HEAD_SIZE) + bias)
    return (weights @ v).swapaxes(1, 2).reshape(x.shape)


def add_and_norm(params: Params, x: jax.Array, residual: jax.Array) -> jax.Array:
    return layer_norm(params["LayerNorm"], linear(params["dense"], x) + residual, EPSILON)


def block(params: Params, x: jax.Array, bias: jax.Array) -> jax.Array:
    x = add_and_norm(params["attention"]["output"], attention(params["attention"]["self"], x, bias), x)
    hidden = jax.nn.gelu(linear(params["intermediate"]["dense"], x), approximate=False)
    return add_and_norm(params["output"], hidden, x)


def embed(params: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Unit-length embeddings (batch, 384) of token ids (batch, tokens). `mask` is 1 at a token and 0 at padding."""
    tables = params["embeddings"]
    x = jnp.take(tables["word_embeddings"]["weight"], ids, axis=0) + tables["token_type_embeddings"]["weight"][0]
    x = layer_norm(tables["LayerNorm"], x + tables["position_embeddings"]["weight"][: ids.shape[1]], EPSILON)

    mask = mask.astype(x.dtype)
    bias = (1 - mask[:, None, None, :]) * jnp.finfo(x.dtype).min
    for layer in in_order(params["encoder"]["layer"]):
        x = block(layer, x, bias)

    mean = (x * mask[:, :, None]).sum(axis=1) / jnp.maximum(mask.sum(axis=1, keepdims=True), 1e-9)
    return mean / jnp.maximum(jnp.linalg.norm(mean, axis=-1, keepdims=True), 1e-12)
