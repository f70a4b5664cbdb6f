"""The narrow types in which weights may reach the device. A value of one is a *level*, and its bits are its *code*."""

import ml_dtypes
import numpy as np

from jax_npu.compiler.ir.types import F32, FLOATS, NARROW

# The quantiles of a normal distribution, from appendix E of the QLoRA paper.
_NF4 = (-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0)
_NF4_ABOVE_ZERO = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)


def _every(dtype: type, bits: int) -> np.ndarray:
    return np.arange(2**bits, dtype=np.uint8).view(dtype).astype(F32)


# For each type, the level of each code. Intel's compiler takes no fp4, but each of its values is one of fp8.
LEVELS = {
    "int4": _every(ml_dtypes.int4, 4),
    "uint4": _every(ml_dtypes.uint4, 4),
    "nf4": np.array([*_NF4, *_NF4_ABOVE_ZERO], F32),
    "int8": _every(np.int8, 8),
    "uint8": _every(np.uint8, 8),
    "float8_e4m3fn": _every(ml_dtypes.float8_e4m3fn, 8),
    "float8_e5m2": _every(ml_dtypes.float8_e5m2, 8),
}


def bits_of(kind: str) -> int:
    return 4 if len(LEVELS[kind]) == 16 else 8


def signed(kind: str) -> str:
    """The type in which levels reach the device. uint4 goes as the int4 `q - 8`, which the fast array multiplies."""
    return "int4" if kind == "uint4" else kind


def may_have(kind: str, groups: bool, zero_point: bool) -> bool:
    """Whether a dense layer's levels may come with these. Intel's compiler refuses fp8 with a scale for each group."""
    return kind in NARROW or not (zero_point or (groups and kind != "nf4"))


def holds(kind: str, values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether each of these few values is a level. A program has NF4's levels only as rounded to its own `dtype`."""
    if kind != "nf4" or dtype not in FLOATS:
        return bool(np.isin(values, LEVELS[kind]).all())
    return bool((np.abs(values[:, None] - LEVELS[kind].astype(dtype).astype(F32)).min(1) < 1e-6).all())


def encoded(levels: np.ndarray, kind: str) -> np.ndarray:
    """An array whose bytes are the codes of these levels. NumPy has no NF4, so its codes come as uint4."""
    if kind == "nf4":
        codes = np.zeros(levels.shape, np.uint8)
        for between in (LEVELS[kind][1:] + LEVELS[kind][:-1]) / 2:
            codes += levels > between
        return codes.view(ml_dtypes.uint4)
    # Not every pair of narrow types has a cast of its own.
    is_direct = levels.dtype.name == kind or levels.dtype.isbuiltin == 1
    return (levels if is_direct else levels.astype(F32)).astype(kind, copy=False)
