"""MLIR's tensor types as NumPy shapes and dtypes."""

import re
from typing import Any

import ml_dtypes
import numpy as np
from jax.extend.mlir import ir

Shape = tuple[int, ...]

F32, I32, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.bool_)
F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOATS = (F32, F16, BF16)  # Those that a region takes.
HALF_MAX = 65504.0
HALF_NORMAL = 2.0**-14  # The least f16 that has all its digits.
HALF_LEAST = 2.0**-24  # The least f16 above zero.
HALF_TINY = 2.0**-17  # Below this, half precision has fewer than seven bits left.

_IRREGULAR = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


def shape_and_dtype(mlir_type: ir.Type) -> tuple[Shape, Any]:
    """The dtype is None for what is not a tensor, such as a token."""
    if not isinstance(mlir_type, ir.RankedTensorType):
        return (), None
    element = str(mlir_type.element_type)
    if regular := element not in _IRREGULAR and re.fullmatch(r"(f|i|ui)(\d+)(\w*)", element):
        kind, bits, variant = regular.groups()
        name = f"{_KINDS[kind]}{bits}_{variant.lower()}".rstrip("_")
    else:
        name = _IRREGULAR.get(element, "")
    return tuple(mlir_type.shape), np.dtype(name) if name else None


def without_repeats(value: np.ndarray) -> np.ndarray:
    """The array that `value` is a broadcast of."""
    return np.asarray(value[tuple(slice(None) if stride else slice(1) for stride in value.strides)])
