"""The formats that `freeze` can compress weights to, and their arithmetic. Constants and device copies share both."""

import numpy as np

from jax_npu.compiler.ir.copies import Compression
from jax_npu.compiler.ir.types import F32

# From the widest to the narrowest: each format's bits, and the sizes of group that it tries in turn.
FORMATS = {"int8": (8, ()), "int4": (4, (128, 64, 32))}
WIDEST = next(iter(FORMATS))
_CHUNK = 1 << 20  # This many weights are compressed at a time, which bounds the temporary memory.


def compression_of(inputs: int, name: str) -> Compression:
    """For a layer that sums this many inputs. If no group divides them, it gets int8 with a scale for each output."""
    bits, groups = FORMATS[name]
    return next((Compression(bits, group) for group in groups if inputs % group == 0), Compression(8, inputs))


def compressed(values: np.ndarray, compression: Compression, wants_scales: bool, least: float = 0) -> np.ndarray:
    """The integers q or the scales s of `values = q * s`, as a flat array. A scale nearer 0 than `least` is `least`.

    In each group, the value of the largest magnitude gets the lowest integer: -8 for int4, and -128 for int8.
    """
    groups, lowest = values.reshape(-1, compression.group), -(2 ** (compression.bits - 1))
    result = np.empty((len(groups), 1), F32) if wants_scales else np.empty(groups.shape, np.int8)
    count = min(len(groups), values.size // _CHUNK + 1)
    for chunk, target in zip(np.array_split(groups, count), np.array_split(result, count), strict=True):
        chunk = chunk.astype(F32)
        low, high = chunk.min(1, keepdims=True), chunk.max(1, keepdims=True)
        scales = np.where(-low >= high, low, high) / np.float32(lowest)
        scales[np.abs(scales) < least] = least
        with np.errstate(all="ignore"):  # An infinite weight gives an infinite scale, which the plugin refuses.
            if not wants_scales:
                chunk /= np.where(scales == 0, 1, scales)
            target[...] = scales if wants_scales else np.rint(chunk, out=chunk).clip(lowest, -lowest - 1, out=chunk)
    return result.reshape(-1)
