"""What a model of the zoo is, and the random weights and inputs that the models share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Input = Callable[[np.random.Generator], np.ndarray]

ENVIRONMENT = {"KERAS_BACKEND": "jax", "USE_TORCH": "0", "HF_HUB_OFFLINE": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
DEFAULTS = {
    "JAX_NPU_DEVICE": "emulator-fp16",
    "JAX_NPU_CACHE_MB": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
}

_GAINS = ("gamma", "scale", "var", "weight")  # Vectors with such a name lie around one.


@dataclass
class Model:
    apply: Callable[..., Any]  # It takes the weights and then the inputs.
    weights: Any
    inputs: tuple[Input, ...]
    trains: bool = False  # If so, it returns the new weights and the loss.


@dataclass
class Entry:
    build: Callable[[], Model]
    library: str
    has_loop: bool
    has_choice: bool


ENTRIES: dict[str, Entry] = {}


def entry(library: str, loop: bool = False, choice: bool = False) -> Callable[[Callable[[], Model]], None]:
    """Adds a model under its function's name. The function imports its own library, since that takes seconds."""

    def add(build: Callable[[], Model]) -> None:
        ENTRIES[build.__name__] = Entry(build, library, loop, choice)

    return add


def floats(*shape: int) -> Input:
    return lambda random: random.standard_normal(shape, np.float32)


def images(batch: int, size: int, channels_first: bool = False, scale: float = 1) -> Input:
    """Noise over coarse blocks of colour, so that two images still differ after pooling."""

    def draw(random: np.random.Generator) -> np.ndarray:
        blocks = random.random((batch, 2, 2, 3), np.float32).repeat(size // 2, 1).repeat(size // 2, 2)
        pixels = scale * (0.7 * blocks + 0.3 * random.random(blocks.shape, np.float32))
        return pixels.transpose(0, 3, 1, 2).copy() if channels_first else pixels

    return draw


def integers(*shape: int, below: int = 1000) -> Input:
    return lambda random: random.integers(0, below, shape, np.int32)


def padding_mask(batch: int, length: int) -> Input:
    """Up to a quarter of each sequence is padding."""
    return lambda random: np.asarray(np.arange(length) < random.integers(3 * length // 4, length, (batch, 1)), np.int32)


def examples(inputs: tuple[Input, ...], seed: int = 0) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [draw(random) for draw in inputs]


def random_weight(random: np.random.Generator, name: str, shape: tuple[int, ...], gain: float) -> np.ndarray:
    """A weight that keeps the size of activations. No bias is zero and no scale is one, so no rewrite can drop them."""
    noise = random.standard_normal(shape, np.float32)
    if "embedding" in name:
        return 0.5 * noise
    if "bias" in name or math.prod(shape[:-1]) == 1:
        return 0.1 * noise + any(word in name for word in _GAINS)
    is_depthwise = len(shape) == 4 and shape[-1] == 1
    return gain / math.sqrt(math.prod(shape[: -2 if is_depthwise else -1])) * noise


def random_weights(shapes: Any, gain: float = 1) -> Any:
    random = np.random.default_rng(0)
    return jax.tree.map_with_path(lambda path, leaf: random_weight(random, str(path[-1]), leaf.shape, gain), shapes)


def from_init(module: Any, *inputs: Input, gain: float = 1) -> Model:
    """For anything with `init` and `apply`, as in Flax Linen and Haiku."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *examples(inputs))
    return Model(module.apply, random_weights(shapes, gain), inputs)
