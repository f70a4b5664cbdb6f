"""The formats that `freeze` can compress weights to, and their arithmetic. Constants and device copies share both."""

from functools import cache

import numpy as np

from jax_npu.compiler.ir.copies import Compression
from jax_npu.compiler.ir.levels import LEVELS, encoded
from jax_npu.compiler.ir.types import F32

FORMATS = ("int8", "int4", "nf4")  # From the widest to the narrowest: int4 has more scales than NF4.
WIDEST = FORMATS[0]
_GROUPS = (128, 64, 32)  # The sizes of group that int4 tries in turn.
_CHUNK = 1 << 20  # This many weights are compressed at a time, which bounds the temporary memory.

# NF4 tries these scales for a row, as shares of its largest magnitude. Its levels are not symmetric, so signs count.
_SHARES = np.outer([1, -1], np.linspace(0.4, 1.1, 36)).astype(F32).ravel()
_COARSE, _FINE = 128, 2048  # `weight / scale` is rounded to 1/128 to choose the scale, and 1/2048 for the level.


def compression_of(inputs: int, name: str) -> Compression:
    """For a layer that sums this many inputs. If no group divides them, it gets int8 with a scale for each output."""
    if name == WIDEST or not (group := next((group for group in _GROUPS if inputs % group == 0), 0)):
        return Compression(WIDEST, inputs)
    return Compression(name, group if name == "int4" else inputs)


def compressed(values: np.ndarray, compression: Compression, wants_scales: bool, least: float = 0) -> np.ndarray:
    """The codes of the levels q, or the scales s, of `values = q * s`, as a flat array.

    A scale nearer 0 than `least` is `least`. With integers, each group's value of the largest magnitude gets the
    lowest: -8 for int4, and -128 for int8.
    """
    groups, lowest = values.reshape(-1, compression.group), -(2 ** (compression.bits - 1))
    is_nf4 = compression.kind == "nf4"
    result = np.empty((len(groups), 1), F32) if wants_scales else np.empty(groups.shape, np.int8)
    count = min(len(groups), values.size // _CHUNK + 1)
    for chunk, target in zip(np.array_split(groups, count), np.array_split(result, count), strict=True):
        chunk = chunk.astype(F32)
        low, high = chunk.min(1, keepdims=True), chunk.max(1, keepdims=True)
        extremes = np.where(-low >= high, low, high)
        with np.errstate(all="ignore"):  # An infinite weight gives an infinite scale, which the plugin refuses.
            scales = extremes * _best_shares(chunk, extremes) if is_nf4 else extremes / np.float32(lowest)
            scales[np.abs(scales) < least] = least
            if wants_scales:
                target[...] = scales
            elif is_nf4:
                target[...] = _nf4_codes(_FINE).take(_steps(chunk, scales, _FINE))
            else:
                chunk /= np.where(scales == 0, 1, scales)
                target[...] = np.rint(chunk, out=chunk).clip(lowest, -lowest - 1, out=chunk)
    return result.reshape(-1)


def _best_shares(rows: np.ndarray, extremes: np.ndarray) -> np.ndarray:
    """For each row, the one of _SHARES with the least error. A histogram of the row gives the errors of all at once."""
    errors = _nf4_errors()
    bins = _steps(rows, extremes, _COARSE) + len(errors) * np.arange(len(rows))[:, None]
    counts = np.bincount(bins.ravel(), minlength=len(rows) * len(errors)).reshape(len(rows), -1)
    return _SHARES[(counts @ errors).argmin(1, keepdims=True)]


def _steps(rows: np.ndarray, scales: np.ndarray, steps: int) -> np.ndarray:
    """For `rows / scales`, the index of the nearest in `linspace(-1, 1, 2 * steps + 1)`."""
    places = rows / np.where(scales == 0, 1, scales)
    places *= steps
    places += steps + 0.5
    return places.astype(np.int32).clip(0, 2 * steps)


@cache
def _nf4_codes(steps: int) -> np.ndarray:
    return encoded(np.linspace(-1, 1, 2 * steps + 1), "nf4").view(np.int8)


@cache
def _nf4_errors() -> np.ndarray:
    """The cubed error of each coarse step with each share. Squares would clip the large weights that a model needs.

    The errors are whole numbers, so their sums are exact in any order. That matters because the levels and the scales
    come from separate calls of `compressed`, which must choose the same share.
    """
    values = np.linspace(-1, 1, 2 * _COARSE + 1)[:, None]
    rounded = _SHARES * LEVELS["nf4"][encoded(values / _SHARES, "nf4").view(np.uint8)]
    return np.rint(2.0**36 * np.abs(rounded - values) ** 3)
