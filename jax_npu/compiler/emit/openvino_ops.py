"""Writes one node of the device graph as OpenVINO's ops. Any choice among equal forms is left to the passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_integers import dequantised
from jax_npu.compiler.emit.openvino_rows import rows_of, takes_rows_of_weights
from jax_npu.compiler.ir import hostless_ops, ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, I32

Value = Any  # An OpenVINO node.


def emit(node: Node, *operands: Value) -> Value:
    """Returns the node's OpenVINO value. `operands` are the values of `operands_of(node)`."""
    match node:
        case ops.Attention(bias=bias):
            return opset.scaled_dot_product_attention(*operands[:3], operands[3] if bias else constant(0), constant(1))
        case ops.AveragePool(window=window):
            return opset.avg_pool(*operands, kernel_shape=list(window), exclude_pad=False, **_window(node))
        case ops.Broadcast():
            return opset.broadcast(*operands, _ints(node.shape))
        case ops.Clamp(_, low, high) | hostless_ops.IntegerClamp(_, low, high):
            return opset.clamp(*operands, low, high)
        case ops.Concat(_, axis):
            return opset.concat(list(operands), axis)
        case ops.Constant(_, integers) if integers and node.rank == 2 and (levels := dequantised(integers)) is not None:
            return levels
        case ops.Constant(value):
            return constant(value, node.dtype)
        case ops.Convolving():
            return _convolution(node, *operands)
        case ops.Elu():
            return opset.elu(*operands, 1.0)
        case ops.FakeQuantize(levels=levels):
            return opset.fake_quantize(*operands, levels)
        case ops.Fence() if node.dtype != F32:
            return (opset.logical_or if node.dtype == BOOL else opset.bitwise_or)(*operands, *operands)
        case ops.Fence():  # To Intel's compiler, the sum of two computed values is part of no pattern.
            half = opset.multiply(*operands, constant(0.5))
            return opset.add(half, half)
        case ops.Gelu(_, mode):
            return opset.gelu(*operands, mode)
        case ops.LayerNorm(_, axes, epsilon):
            return opset.mvn(*operands, _ints(axes), True, epsilon, "inside_sqrt")
        case ops.LeakyRelu(_, slope):
            return opset.prelu(*operands, constant([slope]))
        case ops.Matmul():
            return _matmul(node, *operands)
        case ops.MaxPool(window=window):
            return ov.opset1.max_pool(*operands, kernel_shape=list(window), **_window(node))
        case ops.Pad(_, widths, fill):
            return opset.pad(*operands, *map(_ints, zip(*widths, strict=True)), "constant", constant(fill, node.dtype))
        case ops.Reshape():
            return opset.reshape(*operands, _ints(node.shape), False)
        case ops.Reverse():
            return _reverse(node, *operands)
        case ops.RmsNorm(_, axes, epsilon, length=length):  # NormalizeL2 holds no square in half precision.
            unit = opset.normalize_l2(*operands, _ints(axes), epsilon * length, "add")
            return opset.multiply(unit, constant(length**0.5))
        case ops.Round():
            return opset.round(*operands, "half_to_even")
        case ops.Select() if node.dtype == BOOL:  # The CPU device fails if the condition is also one of the values.
            condition, on_true, on_false = operands
            otherwise = opset.logical_and(opset.logical_not(condition), on_false)
            return opset.logical_or(opset.logical_and(condition, on_true), otherwise)
        case ops.Select() if node.dtype == I32:
            return _select_integers(node, *operands)
        case ops.Slice(_, ranges):
            cuts = ((ranges[axis].start, ranges[axis][-1] + 1, ranges[axis].step, axis) for axis in node.cut_axes)
            return opset.slice(*operands, *map(_ints, zip(*cuts, strict=True)))
        case ops.Swish(_, beta):
            return opset.swish(*operands, constant(beta))
        case ops.Take(table) if takes_rows_of_weights(node):
            return rows_of(operands[0], operands[1], table.shape[0])
        case ops.Take(axis=axis):
            return opset.gather(*operands, _ints(axis))
        case ops.ToFloat() | hostless_ops.FromInteger() | hostless_ops.ToInteger():
            return opset.convert(*operands, ov.Type(node.dtype))
        case ops.Transpose(_, order):
            return opset.transpose(*operands, _ints(order))
        case ops.Unclamped():  # Intel's compiler clamps no divisor that is written as `constant - x`.
            return opset.subtract(constant(0), opset.multiply(*operands, constant(-1)))
        case ops.Update(axis=axis):
            return opset.scatter_update(*operands, _ints(axis))
        case ops.Upsample():
            return _upsample(node, *operands)
        case hostless_ops.NamedUnary(_, kind):
            return getattr(opset, kind)(*operands)
        case hostless_ops.Integer():
            return getattr(ov.opset15, node.name.removeprefix("integer_"))(*operands)
        case hostless_ops.TopK(_, count):  # Each value has one output, and a TopK has the positions as its second.
            return opset.convert(opset.topk(*operands, count, 1, "max", "value", "i32").output(1), ov.Type.i32)
        # OpenVINO drops a slice from 0 before a GatherElements, even one that cuts off rows.
        case hostless_ops.TakeAlongAxis(x) if isinstance(unviewed(x), ops.Slice):
            return opset.gather_elements(emit(ops.Fence(x), operands[0]), operands[1], 1)
        case hostless_ops.TakeAlongAxis():
            return opset.gather_elements(*operands, 1)
        case hostless_ops.RoundAway():
            return opset.round(*operands, "half_away_from_zero")
        case hostless_ops.CumSum():
            return opset.cum_sum(*operands, _ints(1))
        case hostless_ops.Scatter(reduction=reduction):
            return opset.scatter_elements_update(*operands, _ints(1), reduction)
        # The other ops have the same names in OpenVINO.
        case ops.Reduction(_, axes):
            return getattr(opset, node.name)(*operands, _ints(axes), True)
        case ops.AlongAxes(_, axes):
            return getattr(opset, node.name)(*operands, *axes)
    return getattr(opset, node.name)(*operands)


def operands_of(node: Node) -> tuple[Node, ...]:
    """A node's inputs, without a layer's constant weights. `emit` arranges those as the kernels want them."""
    match node:
        case ops.Matmul():
            return tuple(x for x in node.inputs if not isinstance(x, ops.Constant))
        case ops.Convolving(x, ops.Constant()):
            return (x,)
    return node.inputs


def as_type(value: Value, shape: Sequence[int], dtype: Any) -> Value:
    """`dtype` is NumPy's or OpenVINO's."""
    if value.get_output_element_type(0) != (element := dtype if isinstance(dtype, ov.Type) else ov.Type(dtype)):
        value = opset.convert(value, element)
    return value if list(value.get_output_shape(0)) == list(shape) else opset.reshape(value, _ints(shape), False)


def _ints(values: Any) -> Value:
    return constant(values, np.int64)


def constant(value: Any, dtype: Any = F32) -> Value:
    return ov.op.Constant(np.array(value, dtype, order="C"))


def _weights(node: ops.Constant, arrange: Callable[[np.ndarray], np.ndarray]) -> Value:
    levels = node.integers and dequantised(node.integers.rearranged(arrange))
    return constant(arrange(node.value)) if levels is None else levels


def _matmul(node: ops.Matmul, *operands: Value) -> Value:
    x, y = node.x, node.y
    left = constant(x.value) if isinstance(x, ops.Constant) else operands[0]
    right = _weights(y, lambda part: part.swapaxes(-1, -2)) if isinstance(y, ops.Constant) else operands[-1]
    return opset.matmul(left, right, node.swapped[0], node.swapped[1] or isinstance(y, ops.Constant))


def _window(node: ops.Convolving | ops.Pool) -> dict[str, list[int]]:
    begin, end = zip(*node.pads, strict=True)
    return {"strides": list(node.strides), "pads_begin": list(begin), "pads_end": list(end)}


def _convolution(node: ops.Convolving, x: Value, kernel: Value | None = None) -> Value:
    groups, transposed = node.groups, isinstance(node, ops.TransposedConvolution)
    outputs, *rest = node.y.shape
    shape = [outputs, *rest] if groups == 1 else [groups, outputs // groups, *rest]
    order = list(range(len(shape)))
    if transposed:  # OpenVINO's transposed kernel has input channels first.
        order[-node.rank], order[1 - node.rank] = order[1 - node.rank], order[-node.rank]
    if isinstance(node.y, ops.Constant):
        kernel = _weights(node.y, lambda part: part.reshape(shape).transpose(order))
    else:
        kernel = as_type(kernel, shape, F32)
        kernel = opset.transpose(kernel, _ints(order)) if transposed else kernel
    name = "group_" * (groups > 1) + "convolution" + "_backprop_data" * transposed
    return getattr(opset, name)(x, kernel, dilations=list(node.dilations), **_window(node))


def _select_integers(node: ops.Select, condition: Value, *choices: Value) -> Value:
    """The CPU device fuses a select with the op that gives its condition, and then computes both in f32.

    It does not if that op compares integers.
    """
    test = unviewed(node.condition, ops.Broadcast | ops.Reshape | ops.Transpose)
    if isinstance(test, ops.Elementwise | ops.Fence) and test.inputs[0].dtype != I32:
        condition = opset.not_equal(opset.convert(condition, ov.Type.i32), constant(0, I32))
    return opset.select(condition, *choices)


def _reverse(node: ops.Reverse, x: Value) -> Value:
    for axis in node.axes:
        x = opset.gather(x, constant(np.arange(node.shape[axis])[::-1], np.int32), _ints(axis))
    return x


def _upsample(node: ops.Upsample, x: Value) -> Value:
    """OpenVINO has an op for the pixels of an image. Any other axis is repeated by a broadcast."""
    before = node.x.shape
    if node.rank == 4 and before[:2] == node.shape[:2] and node.dtype == F32:
        sizes, axes = _ints(node.shape[2:]), _ints([2, 3])
        return opset.interpolate(
            x, sizes, "nearest", "sizes", coordinate_transformation_mode="asymmetric", nearest_mode="floor", axes=axes
        )
    shape = list(before)
    for axis in (axis for axis in range(node.rank) if before[axis] != node.shape[axis]):
        outer, inner = math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])
        repeats = node.shape[axis] // before[axis]
        x = opset.broadcast(as_type(x, [outer, 1, inner], node.dtype), _ints([outer, repeats, inner]))
        shape[axis] = node.shape[axis]
    return as_type(x, shape, node.dtype)
