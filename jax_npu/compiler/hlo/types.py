"""MLIR's tensor types as NumPy shapes and dtypes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler.ir.types import Shape

_IRREGULAR = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


def shape_and_dtype(mlir_type: ir.Type) -> tuple[Shape, Any]:
    """The shape and dtype of an MLIR type. The dtype is None if the type is not a tensor, as for a token."""
    if not isinstance(mlir_type, ir.RankedTensorType):
        return (), None
    element = str(mlir_type.element_type)
    if regular := element not in _IRREGULAR and re.fullmatch(r"(f|i|ui)(\d+)(\w*)", element):
        kind, bits, variant = regular.groups()
        name = f"{_KINDS[kind]}{bits}_{variant.lower()}".rstrip("_")
    else:
        name = _IRREGULAR.get(element, "")
    return tuple(mlir_type.shape), np.dtype(name) if name else None


def with_shape(tensor: Any, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(shape, tensor.element_type)
