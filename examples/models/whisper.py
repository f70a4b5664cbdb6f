"""The encoder of Whisper tiny in plain JAX."""

import jax
from jax import lax

from .common import Params, in_order, layer_norm, linear, load_weights, split_heads

NAME = "openai/whisper-tiny"
EPSILON = 1e-5


def load() -> Params:
    """The encoder's weights (33 MB of a checkpoint of 151 MB), downloaded on first use."""
    return load_weights(NAME, skip=(".decoder.",))["model"]["encoder"]


def convolve(params: Params, x: jax.Array, stride: int) -> jax.Array:
    y = lax.conv_general_dilated(x, params["weight"], (stride,), [(1, 1)])
    return jax.nn.gelu(y + params["bias"][:, None], approximate=False)


def attend(params: Params, x: jax.Array) -> jax.Array:
    q, k, v = (split_heads(linear(params[name], x)) for name in ("q_proj", "k_proj", "v_proj"))
    return linear(params["out_proj"], jax.nn.dot_product_attention(q, k, v).reshape(x.shape))


def encode(params: Params, mel: jax.Array) -> jax.Array:
    """Features (batch, frames / 2, 384) of a log-mel spectrogram (batch, 80, frames). 30 seconds are 3000 frames."""
    x = convolve(params["conv2"], convolve(params["conv1"], mel, 1), 2).transpose(0, 2, 1)
    x = x + params["embed_positions"]["weight"][: x.shape[1]]
    for layer in in_order(params["layers"]):
        x = x + attend(layer["self_attn"], layer_norm(layer["self_attn_layer_norm"], x, EPSILON))
        hidden = linear(layer["fc1"], layer_norm(layer["final_layer_norm"], x, EPSILON))
        x = x + linear(layer["fc2"], jax.nn.gelu(hidden, approximate=False))
    return layer_norm(params["layer_norm"], x, EPSILON)
