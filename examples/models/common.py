"""What the models share: reading a PyTorch checkpoint, and the layers that follow its conventions."""

from typing import Any

import jax
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors import safe_open

Params = dict[str, Any]


def checkpoint(name: str) -> str:
    """The path of a Hugging Face model's weights, downloaded on first use."""
    return hf_hub_download(name, "model.safetensors")


def insert(params: Params, name: str, tensor: Any) -> None:
    *path, leaf = name.split(".")
    for key in path:
        params = params.setdefault(key, {})
    params[leaf] = tensor


def load_weights(name: str, skip: tuple[str, ...] = ()) -> Params:
    """Nested dicts of NumPy arrays: `layer1.0.conv1.weight` is at ["layer1"]["0"]["conv1"]["weight"].

    Tensors whose names contain a string in `skip` are left out.
    """
    params: Params = {}
    with safe_open(checkpoint(name), framework="numpy") as file:
        for tensor in file.offset_keys():
            if not any(part in tensor for part in skip):
                insert(params, tensor, file.get_tensor(tensor))
    return params


def in_order(layers: Params) -> list[Params]:
    """Numbered layers as a list. JAX sorts a dict's keys, which puts "10" before "2"."""
    return [layers[str(index)] for index in range(len(layers))]


def linear(params: Params, x: jax.Array) -> jax.Array:
    y = x @ params["weight"].T
    return y + params["bias"] if "bias" in params else y


def layer_norm(params: Params, x: jax.Array, epsilon: float) -> jax.Array:
    mean, var = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    return (x - mean) * lax.rsqrt(var + epsilon) * params["weight"] + params["bias"]


def split_heads(x: jax.Array, head_size: int = 64) -> jax.Array:
    """(batch, tokens, features) as (batch, tokens, heads, head_size)."""
    return x.reshape(*x.shape[:-1], -1, head_size)
