"""Writes integer weights in the form that the NPU keeps compressed: Constant, Convert, [Subtract], Multiply."""

from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.types import F32, packed, with_repeats_shared, without_repeats

INTEGER_TYPES = {"int4": ov.Type.i4, "uint4": ov.Type.u4, "int8": ov.Type.i8, "uint8": ov.Type.u8}


def dequantised(weights: Integers) -> Any:
    shape = weights.values.shape
    if len(shape) == 2 and 1 < (group := _group_size(weights)) < shape[1]:
        weights = weights.rearranged(lambda part: part.reshape(shape[0], -1, group))
    zero, scale = (without_repeats(with_repeats_shared(part)) for part in (weights.zero, weights.scale))

    value = _converted(weights.values)
    if zero.any():
        narrow = zero.astype(weights.values.dtype)
        value = opset.subtract(value, _converted(narrow) if np.array_equal(narrow.astype(F32), zero) else _floats(zero))
    value = opset.multiply(value, _floats(scale))
    return value if weights.values.shape == shape else opset.reshape(value, np.array(shape), False)


def _group_size(weights: Integers) -> int:
    """The length of the runs along a row that share their scale and zero point."""
    changes = [np.flatnonzero((part[:, 1:] != part[:, :-1]).any(0)) + 1 for part in (weights.zero, weights.scale)]
    return int(np.gcd.reduce(np.concatenate([*changes, weights.values.shape[1:]])))


def _floats(values: np.ndarray) -> Any:
    return ov.op.Constant(np.array(values, F32, order="C"))


def _converted(values: np.ndarray) -> Any:
    tensor = ov.Tensor(INTEGER_TYPES[values.dtype.name], ov.Shape(values.shape))
    tensor.data.view(np.uint8).reshape(-1)[:] = (
        packed(values) if tensor.element_type.bitwidth == 4 else values.view(np.uint8).ravel()
    )
    return opset.convert(ov.op.Constant(tensor), ov.Type.f32)
