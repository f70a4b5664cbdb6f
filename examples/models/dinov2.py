"""DINOv2-small, a vision transformer that embeds images, in plain JAX. Images are NCHW, 224 by 224."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .common import Params, in_order, layer_norm, linear, load_weights, split_heads

NAME = "facebook/dinov2-small"
IMAGE_SIZE = 224
PATCH_SIZE = 14
EPSILON = 1e-6


def bicubic(old: int, new: int) -> np.ndarray:
    """The matrix (new, old) that shrinks one axis as PyTorch does. `jax.image.resize` has a different cubic."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    d = np.abs(centres[:, None] - np.arange(-1, old + 1))
    weights = np.select([d < 1, d < 2], [1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2])
    return (weights @ np.pad(np.eye(old), ((1, 1), (0, 0)), mode="edge")).astype(np.float32)


def load() -> Params:
    """The weights (88 MB), downloaded on first use, with the position embeddings resized to our grid of patches."""
    params = load_weights(NAME, skip=("mask_token",))
    first, grid = np.split(params["embeddings"]["position_embeddings"], [1], axis=1)
    resize = bicubic(round(grid.shape[1] ** 0.5), IMAGE_SIZE // PATCH_SIZE)
    params["embeddings"]["position_embeddings"] = np.concatenate([first, np.kron(resize, resize) @ grid], axis=1)
    return params


def block(params: Params, x: jax.Array) -> jax.Array:
    y = layer_norm(params["norm1"], x, EPSILON)
    q, k, v = (split_heads(linear(params["attention"]["attention"][name], y)) for name in ("query", "key", "value"))
    y = linear(params["attention"]["output"]["dense"], jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
    x = x + y * params["layer_scale1"]["lambda1"]

    y = jax.nn.gelu(linear(params["mlp"]["fc1"], layer_norm(params["norm2"], x, EPSILON)), approximate=False)
    return x + linear(params["mlp"]["fc2"], y) * params["layer_scale2"]["lambda1"]


def encode(params: Params, image: jax.Array) -> jax.Array:
    """Features (batch, 257, 384) of normalised images: the whole image's first, then each patch's."""
    embeddings = params["embeddings"]
    projection = embeddings["patch_embeddings"]["projection"]
    patches = lax.conv(image, projection["weight"], (PATCH_SIZE, PATCH_SIZE), "VALID")
    patches = patches.reshape(*patches.shape[:2], -1).swapaxes(1, 2) + projection["bias"]
    first = jnp.tile(embeddings["cls_token"], (len(image), 1, 1))
    x = jnp.concatenate([first, patches], axis=1) + embeddings["position_embeddings"]
    for layer in in_order(params["encoder"]["layer"]):
        x = block(layer, x)
    return layer_norm(params["layernorm"], x, EPSILON)
