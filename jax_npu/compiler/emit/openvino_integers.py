"""Writes integer weights in the form that the NPU keeps compressed: Constant, Convert, [Subtract], Multiply."""

from itertools import permutations
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.compression import compressed
from jax_npu.compiler.ir.copies import Compression, span_of_levels
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.levels import LEVELS, may_have
from jax_npu.compiler.ir.types import F32, NARROW, Shape, long_axes, packed, with_repeats_shared, without_repeats
from jax_npu.compiler.passes.tune.vectors import shape_for_scales
from jax_npu.target import Target

LEVEL_TYPES = {"int4": ov.Type.i4, "uint4": ov.Type.u4, "int8": ov.Type.i8, "uint8": ov.Type.u8}
LEVEL_TYPES |= {"nf4": ov.Type.nf4, "float8_e4m3fn": ov.Type.f8e4m3, "float8_e5m2": ov.Type.f8e5m2}
_LEAST_SCALE = 2.0**-23  # f16 holds this number, so no constant scale is 0, even for a row of zeros.


def dequantised(weights: Integers) -> Any:
    """The weights as levels, or None if Intel's compiler would refuse those, or they would save nothing."""
    shape = weights.values.shape
    if len(shape) == 2 and 1 < (group := _group_size(weights)) < shape[1]:
        weights = weights.rearranged(lambda part: part.reshape(shape[0], -1, group))
    zero, scale = (without_repeats(with_repeats_shared(part)) for part in (weights.zero, weights.scale))
    is_by_row = scale.shape[-1] == 1
    if weights.kind not in NARROW and not (
        len(shape) == 2 and is_by_row and may_have(weights.kind, scale.ndim > 2, bool(zero.any()))
    ):
        return None
    if len(long_axes(shape)) > 1 and weights.values.size in (zero.size, scale.size):
        return None

    value = _converted(weights.values, weights.kind)
    if zero.any():
        is_narrow = np.isin(zero, LEVELS[weights.kind]).all()
        value = opset.subtract(
            value, _converted(zero.astype(weights.kind), weights.kind) if is_narrow else _floats(zero)
        )
    value = opset.multiply(value, _floats(scale))
    return value if weights.values.shape == shape else opset.reshape(value, np.array(shape), False)


def compress_constant(layer: Any, node: ops.Layer, compression: Compression) -> None:
    """Gives an OpenVINO layer integers and f16 scales in place of its constant weights. `node` is the same layer."""
    summed = 1 if isinstance(node, ops.Matmul) else node.rank - 1
    swap = (-node.rank, -summed) if isinstance(node, ops.TransposedConvolution) else (0, 0)
    value = compressed_constant(layer.input_value(1).get_node().data, compression, summed, swap)
    layer.input(1).replace_source_output(value.output(0))


def compressed_constant(
    weights: np.ndarray, compression: Compression, summed: int = 1, swap: tuple[int, int] = (0, 0)
) -> Any:
    """The weights as integers times f16 scales. Once the axes `swap` are swapped, an output sums the last `summed`."""
    weights = np.ascontiguousarray(weights.swapaxes(*swap))
    shape = weights.shape if compression.is_by_channel else (*weights.shape[:-1], -1, compression.group)
    integers = compressed(weights, compression, False, _LEAST_SCALE).reshape(shape)
    scales = compressed(weights, compression, True, _LEAST_SCALE).reshape(*integers.shape[:-summed], *[1] * summed)
    value = _converted(integers.swapaxes(*swap), compression.kind, ov.Type.f16)
    value = opset.multiply(value, ov.op.Constant(np.array(scales.swapaxes(*swap), np.float16, order="C")))
    value = value if compression.is_by_channel else opset.reshape(value, np.array(weights.shape), False)
    return opset.convert(value, ov.Type.f32)


def scaled_afterwards(matmul: Any, target: Target, has_bias: bool = False) -> Any:
    """Writes `x @ (q * s)` as `(x @ (q / 256)) * (256 * s)` where the integers q and their scales s are both inputs.

    Intel's compiler also applies such scales after the product, but holds `x @ (q * 7 / 127)` in f16. That is 14 times
    as large, and overflows in flan-t5-base. With the order written out, the fp16 emulators round as the device does.
    """
    if matmul.get_type_name() != "MatMul" or not matmul.get_attributes()["transpose_b"]:
        return matmul
    weights = matmul.input_value(1).get_node()
    if weights.get_type_name() == "Multiply" and len(weights.shape) == 2:
        for integers, scales in permutations(x.get_node() for x in weights.input_values()):
            is_by_row = list(scales.shape) in ([weights.shape[0], 1], [1, 1]) and scales.get_type_name() != "Constant"
            if is_by_row and (bits := _bits_of(integers)):
                span = span_of_levels(bits)
                matmul.input(1).replace_source_output(opset.multiply(integers, _floats(np.array(1 / span))).output(0))
                return _times_row(matmul, _times(scales, span), shape_for_scales(tuple(matmul.shape), target, has_bias))
    return matmul


def _times(value: Any, factor: float) -> Any:
    """`value * factor`. For the value `x * (1 / factor)`, where x is a device copy of scales, that is x with no op."""
    if value.get_type_name() == "Multiply":
        x, y = (each.get_node() for each in value.input_values())
        if y.get_type_name() == "Constant" and (y.data == 1 / factor).all() and x.shape == value.shape:
            return x
    return opset.multiply(value, _floats(np.array(factor)))


def _times_row(result: Any, scales: Any, shape: Shape) -> Any:
    """A layer's result times its scales. With a scale for each output, both are reshaped to `shape` for the product."""
    own = tuple(result.shape)
    if scales.shape[0] == 1 or shape == own:
        return opset.multiply(result, opset.reshape(scales, [*[1] * (len(own) - 1), -1], False))
    return opset.reshape(opset.multiply(*(opset.reshape(x, shape, False) for x in (result, scales))), own, False)


def _bits_of(value: Any) -> int:
    """The width of the integers that the value converts to floats, or 0 if it is no such conversion."""
    is_converted = value.get_type_name() == "Convert" and value.get_input_element_type(0) in LEVEL_TYPES.values()
    return value.get_input_element_type(0).bitwidth if is_converted else 0


def _group_size(weights: Integers) -> int:
    """The length of the runs along a row that share their scale and zero point."""
    changes = [np.flatnonzero((part[:, 1:] != part[:, :-1]).any(0)) + 1 for part in (weights.zero, weights.scale)]
    return int(np.gcd.reduce(np.concatenate([*changes, weights.values.shape[1:]])))


def _floats(values: np.ndarray) -> Any:
    return ov.op.Constant(np.array(values, F32, order="C"))


def _converted(values: np.ndarray, integers: str, floats: Any = ov.Type.f32) -> Any:
    """A constant of the type `integers`, converted to the type `floats`."""
    return opset.convert(levels_constant(values, integers), floats)


def levels_constant(values: np.ndarray, integers: str) -> Any:
    tensor = ov.Tensor(kind := LEVEL_TYPES[integers], ov.Shape(values.shape))
    tensor.data.view(np.uint8).reshape(-1)[:] = packed(values) if kind.bitwidth == 4 else values.view(np.uint8).ravel()
    return ov.op.Constant(tensor)
