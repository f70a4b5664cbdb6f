"""The Llama family in plain JAX: a whole sequence at once, or in steps with a cache of keys and values.

It computes in the type of its weights, which most checkpoints store in bf16.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from jax import lax
from jax.typing import ArrayLike
from safetensors import safe_open

from .common import Params, in_order, insert, linear, split_heads

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, (batch, positions, key heads, head size)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Config:
    """What the weights' shapes do not tell. It is at params["config"], and its defaults are SmolLM2's."""

    head_size: int = 64
    epsilon: float = 1e-5
    max_positions: int = 8192
    rotary_base: float = 100_000.0
    rotary_factor: float = 1.0  # Waves turn this much slower.
    rotary_band: tuple[float, float] | None = None  # Llama 3 slows only long waves, and blends in between these.
    windows: tuple[int | None, ...] = ()  # How many positions each layer sees, if any has a limit.


SMOLLM2 = Config()


def read_config(settings: dict[str, Any]) -> Config:
    """From the contents of a config.json, as Transformers 4 or 5 writes it."""
    rotary = settings | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    scaling = rotary.get("rope_type", rotary.get("type", "default"))
    for what, value, implemented in (
        ("architecture", settings.get("model_type"), ARCHITECTURES),
        ("activation", settings.get("hidden_act", "silu"), ("silu",)),
        ("rotary scaling", scaling, ("default", "linear", "llama3")),
        ("partial rotary factor", rotary.get("partial_rotary_factor", 1), (1,)),
        ("quantisation", (settings.get("quantization_config") or {}).get("quant_method"), (None,)),
    ):
        if value not in implemented:
            raise ValueError(f"the {what} {value!r} is not implemented, only {', '.join(map(repr, implemented))}")

    band = None
    if scaling == "llama3":
        trained_on = rotary["original_max_position_embeddings"]
        band = trained_on / rotary["high_freq_factor"], trained_on / rotary["low_freq_factor"]
    slides = settings.get("use_sliding_window", settings["model_type"] == "mistral")
    window = settings.get("sliding_window", 4096) if slides else None
    kinds = settings.get("layer_types") or [
        "full_attention" if index < settings.get("max_window_layers", 0) else "sliding_attention"
        for index in range(settings["num_hidden_layers"])
    ]
    return Config(
        head_size=settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"],
        epsilon=settings.get("rms_norm_eps", 1e-6),
        max_positions=settings.get("max_position_embeddings", 2048),
        rotary_base=rotary.get("rope_theta", 10_000.0),
        rotary_factor=1.0 if scaling == "default" else rotary["factor"],
        rotary_band=band,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds) if window else (),
    )


def fetch(model: str, file: str) -> Path:
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    if not Path(model).is_dir():
        return Path(hf_hub_download(model, file))
    if not Path(model, file).is_file():
        raise FileNotFoundError(f"it has no {file}")
    return Path(model, file)


def read_json(model: str, file: str) -> dict[str, Any]:
    """The contents of a file that a model need not have."""
    try:
        return json.loads(fetch(model, file).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return {}


def read_settings(model: str) -> dict[str, Any]:
    """The contents of a model's config.json."""
    try:
        return json.loads(fetch(model, "config.json").read_bytes())
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise FileNotFoundError("it is neither a folder nor a model that the hub lets you read") from error
    except LocalEntryNotFoundError as error:
        raise FileNotFoundError("it is not a folder, and the hub refused it or is out of reach") from error


def load(model: str = NAME, place: Callable[[np.ndarray], Any] = lambda tensor: tensor) -> Params:
    """The weights (269 MB for SmolLM2), downloaded on first use.

    Each goes through `place` as it is read, so that a model can reach a device without being in memory twice.
    """
    settings = read_settings(model)
    params: Params = {"config": read_config(settings)}
    shards = read_json(model, "model.safetensors.index.json").get("weight_map", {}).values()
    for path in [fetch(model, shard) for shard in sorted(set(shards)) or ["model.safetensors"]]:
        with safe_open(path, framework="numpy") as file:
            names = file.offset_keys()
        for name in names:
            if "rotary_emb" in name or (name == "lm_head.weight" and settings.get("tie_word_embeddings")):
                continue
            # An open file keeps in memory every page that was read from it.
            with safe_open(path, framework="numpy") as file:
                insert(params, name.removeprefix("model."), place(file.get_tensor(name)))
    for index in range(settings["num_hidden_layers"]):
        if str(index) not in params.get("layers", {}):
            raise ValueError(f"its weights lack model.layers.{index}")
    return params


def rms_norm(params: Params, x: jax.Array, config: Config = SMOLLM2) -> jax.Array:
    wide = x.astype(jnp.float32)
    normalised = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + config.epsilon)
    return normalised.astype(x.dtype) * params["weight"]


def frequencies(config: Config) -> np.ndarray:
    plain = config.rotary_base ** (-np.arange(0, config.head_size, 2) / config.head_size)
    slowed = plain / config.rotary_factor
    if config.rotary_band:
        shortest, longest = config.rotary_band
        slowed += (plain - slowed) * np.interp(plain / (2 * np.pi), (1 / longest, 1 / shortest), (0, 1))
    return slowed.astype(np.float32)


def rotate(x: jax.Array, positions: jax.Array, config: Config = SMOLLM2) -> jax.Array:
    """Rotary embedding of x (batch, tokens, heads, head size), whose tokens are at `positions` (tokens,)."""
    angles = positions[:, None, None] * frequencies(config)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def queries_keys_values(
    layer: Params, x: jax.Array, positions: jax.Array, config: Config = SMOLLM2
) -> tuple[jax.Array, jax.Array, jax.Array]:
    attention, x = layer["self_attn"], rms_norm(layer["input_layernorm"], x, config)
    q, k, v = (split_heads(linear(attention[name], x), config.head_size) for name in ("q_proj", "k_proj", "v_proj"))
    if "q_norm" in attention:
        q, k = rms_norm(attention["q_norm"], q, config), rms_norm(attention["k_norm"], k, config)
    return rotate(q, positions, config), rotate(k, positions, config), v


def after_attention(layer: Params, x: jax.Array, attended: jax.Array, config: Config = SMOLLM2) -> jax.Array:
    x = x + linear(layer["self_attn"]["o_proj"], attended.reshape(*x.shape[:-1], -1))
    mlp, h = layer["mlp"], rms_norm(layer["post_attention_layernorm"], x, config)
    return x + linear(mlp["down_proj"], jax.nn.silu(linear(mlp["gate_proj"], h)) * linear(mlp["up_proj"], h))


def unembed(params: Params, x: jax.Array) -> jax.Array:
    head = params["lm_head" if "lm_head" in params else "embed_tokens"]
    return linear(head, rms_norm(params["norm"], x, params["config"]))


def logits(params: Params, ids: jax.Array) -> jax.Array:
    """Logits (batch, tokens, vocabulary) of the token that follows each of `ids` (batch, tokens)."""
    config, x = params["config"], params["embed_tokens"]["weight"][ids]
    for index, layer in enumerate(in_order(params["layers"])):
        q, k, v = queries_keys_values(layer, x, jnp.arange(ids.shape[1]), config)
        reach = (config.windows[index] - 1, 0) if config.windows and config.windows[index] else None
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=reach)
        x = after_attention(layer, x, attended, config)
    return unembed(params, x)


def empty_cache(params: Params, positions: int, batch: int = 1) -> Cache:
    weight, head_size = params["layers"]["0"]["self_attn"]["k_proj"]["weight"], params["config"].head_size
    shape = (batch, positions, weight.shape[0] // head_size, head_size)
    return [(jnp.zeros(shape, weight.dtype), jnp.zeros(shape, weight.dtype)) for _ in params["layers"]]


def step(
    params: Params, cache: Cache, ids: jax.Array, position: ArrayLike, last: ArrayLike | None = None
) -> tuple[jax.Array, Cache]:
    """Logits (batch, vocabulary) of what follows `ids` (batch, tokens), and the cache with them added.

    `ids` is a chunk of a prompt or one token. It starts at the scalar `position`, and must end within the cache.
    In a padded chunk, the scalar `last` is the index of the last real token. The padding's rows do no harm: each is
    overwritten before a real token sees it.
    """
    config, x = params["config"], params["embed_tokens"]["weight"][ids]
    positions = jnp.arange(ids.shape[1]) + position
    updated = []
    for index, (layer, (keys, values)) in enumerate(zip(in_order(params["layers"]), cache, strict=True)):
        q, k, v = queries_keys_values(layer, x, positions, config)
        keys = lax.dynamic_update_slice(keys, k, (0, position, 0, 0))
        values = lax.dynamic_update_slice(values, v, (0, position, 0, 0))
        seen = jnp.arange(keys.shape[1]) <= positions[:, None]
        if config.windows and config.windows[index]:
            seen &= jnp.arange(keys.shape[1]) > positions[:, None] - config.windows[index]
        x = after_attention(layer, x, jax.nn.dot_product_attention(q, keys, values, mask=seen[None, None]), config)
        updated.append((keys, values))
    return unembed(params, x[:, -1] if last is None else lax.dynamic_index_in_dim(x, last, 1, keepdims=False)), updated
