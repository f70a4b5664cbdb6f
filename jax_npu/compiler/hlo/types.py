"""MLIR's tensor types in NumPy's terms, and the few StableHLO ops that take several lines to write."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.ir.types import F32, Shape

_IRREGULAR = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_ELEMENTS = {"bool": "i1", "float32": "f32", "int32": "i32", "int64": "i64", "uint8": "ui8"}


def shape_and_dtype(mlir_type: ir.Type) -> tuple[Shape, Any]:
    """The shape and dtype of an MLIR type. The dtype is None if the type is not a tensor, as for a token."""
    if not isinstance(mlir_type, ir.RankedTensorType):
        return (), None
    return tuple(mlir_type.shape), _dtype(str(mlir_type.element_type))


@cache
def _dtype(element: str) -> np.dtype | None:
    if regular := element not in _IRREGULAR and re.fullmatch(r"(f|i|ui)(\d+)(\w*)", element):
        kind, bits, variant = regular.groups()
        name = f"{_KINDS[kind]}{bits}_{variant.lower()}".rstrip("_")
    else:
        name = _IRREGULAR.get(element, "")
    return np.dtype(name) if name else None


def with_shape(tensor: Any, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(shape, tensor.element_type)


def tensor_type(shape: Sequence[int], dtype: Any = F32, context: ir.Context | None = None) -> ir.Type:
    return ir.Type.parse(f"tensor<{''.join(f'{n}x' for n in shape)}{_ELEMENTS[np.dtype(dtype).name]}>", context)


def constant(value: Any, dtype: Any = F32) -> ir.Value:
    array: Any = np.array(value, dtype, order="C")
    return hlo.constant(ir.DenseElementsAttr.get(array))


def compare(x: ir.Value, y: ir.Value, direction: str) -> ir.Value:
    return hlo.compare(x, y, hlo.ComparisonDirectionAttr.get(direction))


def reduced(x: Any, axes: Sequence[int], combine: Callable[..., ir.Value], initial: float) -> ir.Value:
    """Reduces an f32 value, and drops those axes."""
    kept = tensor_type([n for axis, n in enumerate(x.type.shape) if axis not in axes])
    reduce = hlo.ReduceOp([kept], [x], [constant(initial)], list(axes))
    with ir.InsertionPoint(body := reduce.regions[0].blocks.append(tensor_type(()), tensor_type(()))):
        hlo.return_([combine(*body.arguments)])
    return reduce.result
