"""The layers of the sweep: ordinary ones at ordinary sizes, over the spellings that Intel's compiler tells apart."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]
Weights = dict[str, Any]


class Layer(NamedTuple):
    function: Callable[[Weights, Any], Any]
    weights: dict[
        str, Shape
    ]  # Its own. One named `bias` or `gain` is a vector; the last axis of others is the outputs.
    x: Shape

    def arguments(self) -> tuple[Weights, np.ndarray]:
        random = np.random.default_rng(0)
        weights = {
            name: random.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[:-1])))
            for name, shape in self.weights.items()
        }
        return weights, random.standard_normal(self.x, np.float32)


def between_dots(function: Callable[[Weights, Any], Any], own: dict[str, Shape], x: Shape, outputs: int = 0) -> Layer:
    """Adds a narrow dot after the layer, and one before it if it has none: only ops between dots are offloaded."""

    def run(p: Weights, x: Any) -> Any:
        return function(p, x @ p["before"] if "before" in p else x) @ p["after"]

    has_dot = any(len(shape) > 1 for shape in own.values())
    before = {} if has_dot else {"before": (x[-1], x[-1])}
    return Layer(run, own | before | {"after": (outputs or x[-1], 16)}, x)


def dense(x: Shape, outputs: int, has_bias: bool = True) -> Layer:
    own = {"kernel": (x[-1], outputs)} | ({"bias": (outputs,)} if has_bias else {})
    return between_dots(lambda p, x: jax.nn.relu(x @ p["kernel"] + p.get("bias", 0)), own, x, outputs)


def conv(x: Shape, outputs: int, window: Shape, stride: int = 1, dilation: int = 1, groups: int = 1) -> Layer:
    pixels = "DHW"[-len(window) :]
    axes = f"N{pixels}C", f"{pixels}IO", f"N{pixels}C"

    def run(p: Weights, x: Any) -> Any:
        strides, dilations = (stride,) * len(window), (dilation,) * len(window)
        y = lax.conv_general_dilated(x, p["kernel"], strides, "SAME", None, dilations, axes, groups)
        return jax.nn.relu(y + p["bias"])

    return between_dots(run, {"kernel": (*window, x[-1] // groups, outputs), "bias": (outputs,)}, x, outputs)


def depthwise(x: Shape, window: Shape, stride: int = 1, dilation: int = 1) -> Layer:
    return conv(x, x[-1], window, stride, dilation, groups=x[-1])


def transposed(x: Shape, outputs: int, window: Shape, stride: int) -> Layer:
    def run(p: Weights, x: Any) -> Any:
        return jax.nn.relu(lax.conv_transpose(x, p["kernel"], (stride,) * len(window), "SAME"))

    return between_dots(run, {"kernel": (*window, x[-1], outputs)}, x, outputs)


def attention(x: Shape, heads: int, groups: int = 0, **options: Any) -> Layer:
    def run(p: Weights, x: Any) -> Any:
        q, k, v = ((x @ p[name]).reshape(*x.shape[:2], -1, x.shape[2] // heads) for name in "qkv")
        return jax.nn.dot_product_attention(q, k, v, **options).reshape(x.shape) @ p["out"]

    shared = (x[-1], x[-1] // heads * (groups or heads))
    return Layer(run, {"q": (x[-1], x[-1]), "k": shared, "v": shared, "out": (x[-1], x[-1])}, x)


def norm(x: Shape, normalise: Callable[[Any], Any]) -> Layer:
    return between_dots(lambda p, y: normalise(y) * p["gain"] + p["bias"], {"gain": x[-1:], "bias": x[-1:]}, x)


def layer_norm(y: Any, axes: Shape = (-1,)) -> Any:
    centred = y - y.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)


def rms_norm(y: Any) -> Any:
    return y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6)


def group_norm(y: Any, groups: int) -> Any:
    return layer_norm(y.reshape(len(y), -1, groups, y.shape[-1] // groups), (1, 3)).reshape(y.shape)


def pool(x: Shape, kind: str, window: Shape, stride: int, padding: str = "SAME") -> Layer:
    initial, step = (-np.inf, lax.max) if kind == "max" else (0.0, lax.add)
    strides = (1, *[stride] * len(window), 1)
    count = 1 if kind == "max" else math.prod(window)
    return between_dots(
        lambda _, y: lax.reduce_window(y, initial, step, (1, *window, 1), strides, padding) / count, {}, x
    )


def resize(x: Shape, pixels: Shape, method: str) -> Layer:
    return between_dots(lambda _, y: jax.image.resize(y, (x[0], *pixels, x[-1]), method), {}, x)


def encoder(tokens: int, width: int, heads: int, norms_first: bool) -> Layer:
    """Two layers of a transformer, with a bias everywhere."""
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    shapes |= {f"{name} bias": shape[1:] for name, shape in shapes.items()}
    shapes |= {f"{name} {part}": (width,) for name in ("first", "second") for part in ("gain", "bias")}

    def block(p: Weights, x: Any) -> Any:
        def linear(name: str, y: Any) -> Any:
            return y @ p[name] + p[f"{name} bias"]

        def attend(y: Any) -> Any:
            split = (linear(name, y).reshape(1, tokens, heads, -1) for name in "qkv")
            return linear("o", jax.nn.dot_product_attention(*split).reshape(y.shape))

        def feed(y: Any) -> Any:
            return linear("down", jax.nn.gelu(linear("up", y), approximate=False))

        for name, part in (("first", attend), ("second", feed)):
            y = x if norms_first else x + part(x)
            normed = layer_norm(y) * p[f"{name} gain"] + p[f"{name} bias"]
            x = x + part(normed) if norms_first else normed
        return x

    def run(p: Weights, x: Any) -> Any:
        for number in "01":
            x = block({name: p[number + name] for name in shapes}, x)
        return x

    return between_dots(run, {n + name: shape for n in "01" for name, shape in shapes.items()}, (1, tokens, width))


LAYERS = {
    "dense-token": dense((1, 1, 2048), 2048),
    "dense-2d": dense((128, 384), 1536),
    "dense-3d": dense((1, 128, 384), 1536),
    "dense-3d-no-bias": dense((1, 128, 384), 1536, has_bias=False),
    "dense-3d-batch": dense((8, 64, 512), 512),
    "dense-4d": dense((1, 28, 28, 192), 768),
    "dense-odd": dense((1, 197, 500), 1001),
    "conv-1x1": conv((1, 56, 56, 64), 256, (1, 1)),
    "conv-3x3": conv((1, 56, 56, 64), 64, (3, 3)),
    "conv-3x3-deep": conv((1, 7, 7, 512), 512, (3, 3)),
    "conv-3x3-batch": conv((8, 32, 32, 32), 64, (3, 3)),
    "conv-3x3-stride-2": conv((1, 56, 56, 64), 128, (3, 3), stride=2),
    "conv-3x3-odd": conv((1, 57, 57, 35), 67, (3, 3)),
    "conv-3x3-dilated-2": conv((1, 56, 56, 64), 64, (3, 3), dilation=2),
    "conv-3x3-dilated-12": conv((1, 33, 33, 256), 128, (3, 3), dilation=12),
    "conv-3x3-4-groups": conv((1, 28, 28, 256), 256, (3, 3), groups=4),
    "conv-3x3-32-groups": conv((1, 56, 56, 128), 128, (3, 3), groups=32),
    "conv-7x7-stem": conv((1, 224, 224, 3), 64, (7, 7), stride=2),
    "conv-4x4-patches": conv((1, 224, 224, 3), 96, (4, 4), stride=4),
    "conv-16x16-patches": conv((1, 224, 224, 3), 384, (16, 16), stride=16),
    "conv-15x15": conv((1, 32, 32, 32), 32, (15, 15)),
    "conv-3x3x3": conv((1, 8, 28, 28, 32), 32, (3, 3, 3)),
    "conv-1d-3": conv((1, 1500, 80), 384, (3,)),
    "conv-1d-dilated-64": conv((1, 2000, 64), 64, (3,), dilation=64),
    "conv-1d-waveform": conv((1, 16000, 1), 512, (10,), stride=5),
    "conv-1d-stft": conv((1, 16000, 1), 402, (400,), stride=160),
    "conv-1d-filter": conv((1, 16000, 1), 1, (255,)),
    "conv-1d-filter-bank": conv((1, 3200, 1), 80, (251,)),
    "conv-1d-41-stride-4": conv((1, 2000, 64), 128, (41,), stride=4),
    "conv-blur-15x15": conv((1, 256, 256, 1), 1, (15, 15)),
    "conv-1d-128-16-groups": conv((1, 100, 768), 768, (128,), groups=16),
    "depthwise-3x3": depthwise((1, 56, 56, 144), (3, 3)),
    "depthwise-5x5-stride-2": depthwise((1, 56, 56, 144), (5, 5), stride=2),
    "depthwise-7x7": depthwise((1, 28, 28, 192), (7, 7)),
    "depthwise-3x3-dilated-2": depthwise((1, 33, 33, 320), (3, 3), dilation=2),
    "depthwise-3x3-odd": depthwise((1, 28, 28, 58), (3, 3)),
    "depthwise-wide-31x31": depthwise((1, 28, 28, 128), (31, 31)),
    "depthwise-blur-21x1": depthwise((1, 256, 256, 3), (21, 1)),
    "depthwise-1d-31-stride-2": depthwise((1, 500, 256), (31,), stride=2),
    "depthwise-1d-4": depthwise((1, 512, 1536), (4,)),
    "depthwise-1d-31": depthwise((1, 500, 256), (31,)),
    "depthwise-1d-87-dilated-2": depthwise((1, 500, 256), (87,), dilation=2),
    "transposed-2x2": transposed((1, 32, 32, 128), 64, (2, 2), 2),
    "transposed-3x3": transposed((1, 32, 32, 128), 64, (3, 3), 2),
    "transposed-4x4": transposed((1, 32, 32, 128), 64, (4, 4), 2),
    "transposed-16x16": transposed((1, 28, 28, 21), 21, (16, 16), 8),
    "transposed-1d-16": transposed((1, 200, 256), 128, (16,), 8),
    "transposed-1d-inverse-stft": transposed((1, 250, 258), 1, (256,), 64),
    "attention-128": attention((1, 128, 384), 12),
    "attention-197": attention((1, 197, 384), 6),
    "attention-windows": attention((64, 49, 96), 3),
    "attention-causal-grouped": attention((1, 512, 576), 9, groups=3, is_causal=True),
    "norm-layer": norm((1, 512, 768), layer_norm),
    "norm-layer-of-pixels": norm((1, 56, 56, 96), layer_norm),
    "norm-rms": norm((1, 512, 768), rms_norm),
    "norm-group": norm((1, 32, 32, 320), partial(group_norm, groups=32)),
    "norm-instance": norm((1, 64, 64, 64), partial(layer_norm, axes=(1, 2))),
    "pool-max-3x3": pool((1, 112, 112, 64), "max", (3, 3), 2),
    "pool-max-13x13": pool((1, 20, 20, 256), "max", (13, 13), 1),
    "pool-max-1d": pool((1, 4000, 128), "max", (4,), 4),
    "pool-mean-3x3": pool((1, 35, 35, 192), "mean", (3, 3), 1),
    "pool-mean-16x16": pool((1, 64, 64, 128), "mean", (16, 16), 16, "VALID"),
    "pool-global": between_dots(lambda _, y: y.mean((1, 2)), {}, (1, 56, 56, 96)),
    "resize-nearest": resize((1, 40, 40, 128), (80, 80), "nearest"),
    "resize-nearest-uneven": resize((1, 38, 38, 128), (75, 75), "nearest"),
    "resize-linear": resize((1, 32, 32, 128), (64, 64), "linear"),
    "resize-cubic": resize((1, 32, 32, 64), (128, 128), "cubic"),
    "resize-720p": resize((1, 720, 1280, 3), (224, 224), "linear"),
    "minilm-2-layers": encoder(128, 384, 12, norms_first=False),
    "vit-2-layers": encoder(197, 768, 12, norms_first=True),
    "whisper-2-layers": encoder(1500, 384, 6, norms_first=True),
}
