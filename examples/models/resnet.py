"""ResNet-18 for inference in plain JAX, with timm's ImageNet weights. Images are NCHW."""

import jax
from jax import lax

from .common import Params, linear, load_weights

NAME = "timm/resnet18.a1_in1k"


def load() -> Params:
    """The weights (47 MB), downloaded on first use."""
    return load_weights(NAME, skip=("num_batches_tracked",))  # only training reads it


def conv(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    pad = params["weight"].shape[-1] // 2
    return lax.conv_general_dilated(x, params["weight"], (stride, stride), [(pad, pad)] * 2)


def batch_norm(params: Params, x: jax.Array) -> jax.Array:
    mean, var, scale, bias = (params[key][:, None, None] for key in ("running_mean", "running_var", "weight", "bias"))
    return (x - mean) * lax.rsqrt(var + 1e-5) * scale + bias


def block(params: Params, x: jax.Array) -> jax.Array:
    stride = 2 if "downsample" in params else 1
    y = jax.nn.relu(batch_norm(params["bn1"], conv(params["conv1"], x, stride)))
    y = batch_norm(params["bn2"], conv(params["conv2"], y))
    if "downsample" in params:
        x = batch_norm(params["downsample"]["1"], conv(params["downsample"]["0"], x, stride))
    return jax.nn.relu(x + y)


def resnet18(params: Params, image: jax.Array) -> jax.Array:
    """Logits (batch, 1000) of normalised images (batch, 3, height, width)."""
    x = jax.nn.relu(batch_norm(params["bn1"], conv(params["conv1"], image, stride=2)))
    x = lax.reduce_window(x, -float("inf"), lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    for layer in ("layer1", "layer2", "layer3", "layer4"):
        x = block(params[layer]["0"], x)
        x = block(params[layer]["1"], x)
    return linear(params["fc"], x.mean(axis=(2, 3)))
