"""Computes the contents of a weight's device copy from its array."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jax_npu.compiler.ir.compression import compressed
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.levels import bits_of
from jax_npu.compiler.ir.types import F32, packed

_BLOCK = 64  # A transpose moves this many columns at a time, so that they stay in the processor's cache.


def arranged(copy: Copy, array: np.ndarray) -> np.ndarray:
    """A flat array of the copy's `dtype` and `shape`. It is a view of the array if that is laid out right already."""
    # NumPy moves its own types faster than bf16. A derived array may be a broadcast, and the strides need it dense.
    bits = np.ascontiguousarray(array.view(f"u{array.itemsize}")).reshape(-1)
    bits = copy.picks.from_array(bits) if copy.picks else bits
    view = as_strided(bits[copy.offset :], copy.dims, [stride * array.itemsize for stride in copy.strides])
    values = _dense(view).reshape(-1).view(array.dtype)
    if copy.compression:
        values = compressed(values, copy.compression, copy.is_scales)
    if copy.scale != 1 and (copy.is_scales or not copy.compression):
        values = np.multiply(values, np.float32(copy.scale), dtype=F32)
    if not copy.integers:
        return values
    return packed(values) if bits_of(copy.integers) == 4 else values.view(np.uint8)


def _dense(view: np.ndarray) -> np.ndarray:
    if view.flags.c_contiguous:
        return view
    dense = np.empty(view.shape, view.dtype)
    for start in range(0, view.shape[-1], _BLOCK):
        dense[..., start : start + _BLOCK] = view[..., start : start + _BLOCK]
    return dense
