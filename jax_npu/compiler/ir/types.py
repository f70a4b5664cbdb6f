"""Shapes and dtypes, and the limits of half precision."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]  # For each axis, an amount at its start and one at its end.

F32, I32, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.bool_)
F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOATS = (F32, F16, BF16)  # The float types that a region takes.
NARROW = ("int4", "uint4", "int8", "uint8")  # The integers that a region takes as weights.
HALF_MAX = 65504.0
HALF_WHOLE = 2048  # Up to here, f16 has every whole number.
HALF_NORMAL = 2.0**-14  # The least f16 that has all its digits.
HALF_LEAST = 2.0**-24  # The least f16 above zero.
HALF_TINY = 2.0**-17  # Below this, half precision has fewer than seven bits left.
# Intel's compiler raises the epsilon of a layer norm's variance, and of an RMS norm's sum of squares, to these.
LEAST_LAYER_EPSILON, LEAST_RMS_EPSILON = 2.0**-23, 1e-9

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # The transposes of an image from NCHW to NHWC, and back.
NO_PADS = ((0, 0), (0, 0))


def without_repeats(value: np.ndarray) -> np.ndarray:
    """The array that `value` is a broadcast of."""
    return np.asarray(value[tuple(slice(None) if stride else slice(1) for stride in value.strides)])


def with_repeats_shared(value: np.ndarray) -> np.ndarray:
    """The same values, as a broadcast along each axis that they do not vary on."""
    core = value
    for axis, length in enumerate(value.shape):
        if length > 1 and np.array_equal(first := core.take([0], axis), core.take([-1], axis)):
            core = first if (core == first).all() else core
    return np.broadcast_to(core, value.shape)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


@lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def packed(values: np.ndarray) -> np.ndarray:
    """Integers of four bits as OpenVINO holds them: two to a byte, the first in its low half."""
    flat = np.pad(values.view(np.uint8).ravel() & 15, (0, values.size % 2))
    return flat[::2] | flat[1::2] << 4


def sides_of(pixels: int) -> tuple[int, int]:
    """The height and the width of the squarest image with this many pixels."""
    width = max(n for n in range(1, math.isqrt(pixels) + 1) if pixels % n == 0)
    return pixels // width, width


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


class Picks(bytes):
    """Positions in a flat array, as int32 that count from 1. A position of 0 picks a zero."""

    def from_array(self, flat: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros(1, flat.dtype), flat])[np.frombuffer(self, I32)]

    def __repr__(self) -> str:
        return f"#{hashlib.sha256(self).hexdigest()[:16]}"


@dataclass(frozen=True)
class Derivation:
    """An array that the program computes from weights alone, or one part of it if it is `(levels - zero) * scale`.

    Each part has the shape of the whole, so the same view applies to all. The offset is `-zero * scale`.
    """

    digest: str  # Of the expression, with its arguments numbered as they come in it.
    arguments: tuple[int, ...]
    steps: tuple[int, ...]  # The numbers of the ops from the levels to the whole, or else only of the whole.
    kind: str = ""  # The type of the levels, if there are any.
    part: Literal["whole", "levels", "scale", "zero", "offset"] = "whole"
    has_scale: bool = False
    has_zero: bool = False
    # Pairs of a stride, and the length of the aligned runs at that stride which have one scale and one zero point.
    runs: tuple[tuple[int, int], ...] = ()

    def __repr__(self) -> str:
        parts = "" if self.part == "whole" else f" in {self.kind} by {len(self.steps)} steps"
        return f"{self.part} of #{self.digest}{parts}"
