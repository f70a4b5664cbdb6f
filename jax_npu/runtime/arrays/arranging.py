"""Computes the contents of a weight's device copy from its array."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jax_npu.compiler.ir.copies import Compression, Copy
from jax_npu.compiler.ir.types import F32, packed

_BLOCK = 64  # A transpose moves so many columns at a time, which stay in the processor's cache.
_CHUNK = 1 << 20  # So many weights are compressed at a time, to bound the memory that it takes.


def arranged(copy: Copy, array: np.ndarray) -> np.ndarray:
    """A flat array of the copy's `dtype` and `shape`. It is a view of the array if that is laid out right already."""
    bits = array.reshape(-1).view(f"u{array.itemsize}")  # NumPy moves its own types faster than bf16.
    bits = copy.picks.from_array(bits) if copy.picks else bits
    view = as_strided(bits[copy.offset :], copy.dims, [stride * array.itemsize for stride in copy.strides])
    values = _dense(view).reshape(-1).view(array.dtype)
    if copy.compression:
        values = _compressed(values, copy.scale, copy.compression, copy.is_scales)
    elif copy.scale != 1:
        values = np.multiply(values, np.float32(copy.scale), dtype=F32)
    return values if not copy.integers else packed(values) if "4" in copy.integers else values.view(np.uint8)


def _dense(view: np.ndarray) -> np.ndarray:
    if view.flags.c_contiguous:
        return view
    dense = np.empty(view.shape, view.dtype)
    for start in range(0, view.shape[-1], _BLOCK):
        dense[..., start : start + _BLOCK] = view[..., start : start + _BLOCK]
    return dense


def _compressed(values: np.ndarray, factor: float, compression: Compression, wants_scales: bool) -> np.ndarray:
    """The integers or their scales. A group's value of the largest magnitude gets the lowest integer, as in NNCF."""
    groups, lowest = values.reshape(-1, compression.group), -(2 ** (compression.bits - 1))
    result = np.empty((len(groups), 1), F32) if wants_scales else np.empty(groups.shape, np.int8)
    count = min(len(groups), values.size // _CHUNK + 1)
    for chunk, target in zip(np.array_split(groups, count), np.array_split(result, count), strict=True):
        chunk = chunk.astype(F32)
        least, most = chunk.min(1, keepdims=True), chunk.max(1, keepdims=True)
        scales = np.where(-least >= most, least, most) / np.float32(lowest)
        with np.errstate(all="ignore"):  # A weight that is not finite gives such a scale, which the plugin refuses.
            if wants_scales:
                target[...] = scales * np.float32(factor)
            else:
                chunk /= np.where(scales == 0, 1, scales)
                target[...] = np.rint(chunk, out=chunk).clip(lowest, -lowest - 1, out=chunk)
    return result.reshape(-1)
