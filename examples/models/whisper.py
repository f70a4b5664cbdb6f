"""Whisper tiny in plain JAX: the encoder, and the decoder with its greedy loop."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from jax.typing import ArrayLike

from .common import Params, in_order, layer_norm, linear, load_weights, split_heads

NAME = "openai/whisper-tiny"
EPSILON = 1e-5
VOCABULARY = 51865
END, START = 50257, 50258
POSITIONS = 448

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, (1, positions, heads, 64)


def load() -> Params:
    """The encoder's weights (33 MB of a checkpoint of 151 MB), downloaded on first use."""
    return load_weights(NAME, skip=(".decoder.",))["model"]["encoder"]


def load_decoder() -> Params:
    """The decoder's weights (118 MB)."""
    return load_weights(NAME, skip=(".encoder.",))["model"]["decoder"]


def load_rules(language: str | None = None) -> np.ndarray:
    """Which tokens may come first, second and so on after START. The last row holds from there on.

    They are a language, the task, that there are no timestamps, the start of the text, and its rest.
    """
    settings = json.loads(Path(hf_hub_download(NAME, "generation_config.json")).read_bytes())
    languages = {name.strip("<|>"): token for name, token in settings["lang_to_id"].items()}
    if language and language not in languages:
        raise ValueError(f"it has no language {language!r}, only {' '.join(languages)}")
    allowed = np.zeros((5, VOCABULARY), bool)
    allowed[0, languages[language] if language else list(languages.values())] = True
    allowed[1, settings["task_to_id"]["transcribe"]] = True
    allowed[2, settings["no_timestamps_token_id"]] = True
    allowed[3:] = True
    allowed[3:, settings["suppress_tokens"]] = False
    allowed[3, settings["begin_suppress_tokens"]] = False
    return allowed


def convolve(params: Params, x: jax.Array, stride: int) -> jax.Array:
    y = lax.conv_general_dilated(x, params["weight"], (stride,), [(1, 1)])
    return jax.nn.gelu(y + params["bias"][:, None], approximate=False)


def keys_values(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return split_heads(linear(params["k_proj"], x)), split_heads(linear(params["v_proj"], x))


def attend(
    params: Params, x: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    attended = jax.nn.dot_product_attention(split_heads(linear(params["q_proj"], x)), keys, values, mask=mask)
    return linear(params["out_proj"], attended.reshape(x.shape))


def feed_forward(layer: Params, x: jax.Array) -> jax.Array:
    hidden = linear(layer["fc1"], layer_norm(layer["final_layer_norm"], x, EPSILON))
    return linear(layer["fc2"], jax.nn.gelu(hidden, approximate=False))


def encode(params: Params, mel: jax.Array) -> jax.Array:
    """Features (batch, frames / 2, 384) of a log-mel spectrogram (batch, 80, frames). 30 seconds are 3000 frames."""
    x = convolve(params["conv2"], convolve(params["conv1"], mel, 1), 2).transpose(0, 2, 1)
    x = x + params["embed_positions"]["weight"][: x.shape[1]]
    for layer in in_order(params["layers"]):
        h = layer_norm(layer["self_attn_layer_norm"], x, EPSILON)
        x = x + attend(layer["self_attn"], h, *keys_values(layer["self_attn"], h))
        x = x + feed_forward(layer, x)
    return layer_norm(params["layer_norm"], x, EPSILON)


def step(params: Params, heard: Cache, cache: Cache, token: jax.Array, position: jax.Array) -> tuple[jax.Array, Cache]:
    """Logits (VOCABULARY,) of what follows the scalar `token` at `position`, and the cache with it added."""
    x = (params["embed_tokens"]["weight"][token] + params["embed_positions"]["weight"][position])[None, None]
    seen = (jnp.arange(POSITIONS) <= position)[None, None, None]
    updated = []
    for layer, sound, (keys, values) in zip(in_order(params["layers"]), heard, cache, strict=True):
        h = layer_norm(layer["self_attn_layer_norm"], x, EPSILON)
        k, v = keys_values(layer["self_attn"], h)
        keys = lax.dynamic_update_slice(keys, k, (0, position, 0, 0))
        values = lax.dynamic_update_slice(values, v, (0, position, 0, 0))
        x = x + attend(layer["self_attn"], h, keys, values, seen)
        x = x + attend(layer["encoder_attn"], layer_norm(layer["encoder_attn_layer_norm"], x, EPSILON), *sound)
        x = x + feed_forward(layer, x)
        updated.append((keys, values))
    return linear(params["embed_tokens"], layer_norm(params["layer_norm"], x, EPSILON))[0, 0], updated


def transcribe(
    encoder: Params, decoder: Params, rules: jax.Array, mel: jax.Array, limit: ArrayLike = POSITIONS
) -> jax.Array:
    """The greedy tokens (POSITIONS,) for one spectrogram (1, 80, frames): at most `limit`, and then END's."""
    features = encode(encoder, mel)
    heard = [keys_values(layer["encoder_attn"], features) for layer in in_order(decoder["layers"])]

    def is_unfinished(state: tuple[jax.Array, jax.Array, Cache]) -> jax.Array:
        position, tokens, _ = state
        return (position + 1 < jnp.minimum(limit, POSITIONS)) & (tokens[position] != END)

    def add_token(state: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, jax.Array, Cache]:
        position, tokens, cache = state
        logits, cache = step(decoder, heard, cache, tokens[position], position)
        allowed = rules[jnp.minimum(position, len(rules) - 1)]
        return position + 1, tokens.at[position + 1].set(jnp.where(allowed, logits, -jnp.inf).argmax()), cache

    empty = split_heads(jnp.zeros((1, POSITIONS, features.shape[-1]), features.dtype))
    start = jnp.int32(0), jnp.full(POSITIONS, END).at[0].set(START), [(empty, empty)] * len(heard)
    return lax.while_loop(is_unfinished, add_token, start)[1]
