"""Writes one node of the device graph as OpenVINO's ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_integers import dequantised
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import array_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32

Value = Any  # An OpenVINO node.
_PLAIN_RANK = 4  # A transpose up to this rank is written as it is.


def emit(node: Node, *operands: Value) -> Value:
    """Returns the node's OpenVINO value. `operands` are the values of `operands_of(node)`."""
    match node:
        case ops.Attention():
            return _attention(node, *operands)
        case ops.AveragePool(window=window):
            return opset.avg_pool(*operands, kernel_shape=list(window), exclude_pad=False, **_window(node))
        case ops.Broadcast():
            return opset.broadcast(*operands, _ints(node.shape))
        case ops.Clamp(_, low, high):
            return opset.clamp(*operands, low, high)
        case ops.Concat(_, axis):
            return opset.concat(list(operands), axis)
        case ops.Constant(value):
            return _constant(value)
        case ops.Convolving():
            return _convolution(node, *operands)
        case ops.Elu():
            return opset.elu(*operands, 1.0)
        case ops.FakeQuantize():
            return _fake_quantize(node, *operands)
        case ops.Fence():  # To the compiler, the sum of two computed values is part of no pattern.
            half = opset.multiply(*operands, _float(0.5))
            return opset.add(half, half)
        case ops.Gelu(_, mode):
            return opset.gelu(*operands, mode)
        case ops.LayerNorm(_, axes, epsilon):
            return opset.mvn(*operands, _ints(axes), True, epsilon, "inside_sqrt")
        case ops.LeakyRelu(_, slope):
            return opset.prelu(*operands, _constant(np.array([slope], F32)))
        case ops.Matmul():
            return _matmul(node, *operands)
        case ops.MaxPool(window=window):
            return ov.opset1.max_pool(*operands, kernel_shape=list(window), **_window(node))
        case ops.Pad(_, widths, fill):
            return opset.pad(*operands, *map(_ints, zip(*widths, strict=True)), "constant", _float(fill))
        case ops.Reshape():
            return opset.reshape(*operands, _ints(node.shape), False)
        case ops.Reverse():
            return _reverse(node, *operands)
        case ops.RmsNorm():
            return _rms_norm(node, *operands)
        case ops.Round():
            return opset.round(*operands, "half_to_even")
        case ops.Slice():
            return _slice(node, *operands)
        case ops.Swish(_, beta):
            return opset.swish(*operands, _float(beta))
        case ops.Take(axis=axis):
            return opset.gather(*operands, _ints(axis))
        case ops.ToFloat():
            return opset.convert(*operands, ov.Type.f32)
        case ops.Transpose():
            return _transpose(node, *operands)
        case ops.Unclamped():  # The compiler spares the result of an op whose first operand is a constant.
            return opset.subtract(_float(0), opset.multiply(*operands, _float(-1)))
        case ops.Update(axis=axis):
            return opset.scatter_update(*operands, _ints(axis))
        case ops.Upsample():
            return _upsample(node, *operands)
        # The other ops have the same names in OpenVINO.
        case ops.Reduction(_, axes):
            return getattr(opset, node.name)(*operands, _ints(axes), True)
        case ops.AlongAxes(_, axes):
            return getattr(opset, node.name)(*operands, *axes)
    return getattr(opset, node.name)(*operands)


def operands_of(node: Node) -> tuple[Node, ...]:
    """A node's inputs, without the weights of a layer. `emit` arranges those as the kernels want them."""
    match node:
        case ops.Matmul():
            return tuple(x for x in node.inputs if not isinstance(x, ops.Constant))
        case ops.Convolving(x, ops.Constant()):
            return (x,)
    return node.inputs


def as_type(value: Value, shape: Sequence[int], dtype: np.dtype) -> Value:
    if value.get_output_element_type(0) != ov.Type(dtype):
        value = opset.convert(value, ov.Type(dtype))
    return value if list(value.get_output_shape(0)) == list(shape) else opset.reshape(value, _ints(shape), False)


def _ints(values: Any) -> Value:
    return ov.op.Constant(np.array(values, np.int64))


def _float(value: float) -> Value:
    return ov.op.Constant(np.array(value, F32))


def _constant(value: np.ndarray) -> Value:
    return ov.op.Constant(np.array(value, order="C"))


def _weights(node: ops.Constant, arrange: Callable[[np.ndarray], np.ndarray]) -> Value:
    return dequantised(node.integers.rearranged(arrange)) if node.integers else _constant(arrange(node.value))


def _matmul(node: ops.Matmul, *operands: Value) -> Value:
    x, y = node.x, node.y
    left = _constant(x.value) if isinstance(x, ops.Constant) else operands[0]
    right = _weights(y, lambda part: part.swapaxes(-1, -2)) if isinstance(y, ops.Constant) else operands[-1]
    swap_x, swap_y = node.swapped
    # The compiler for 3720 refuses some swapped operands that a group of heads shares, so the heads become rows.
    if swap_y and not swap_x and x.rank == y.rank == 4 and y.shape[:2] == (x.shape[0], 1) != x.shape[:2]:
        rows = as_type(left, (x.shape[0], 1, x.shape[1] * x.shape[2], x.shape[3]), F32)
        return as_type(opset.matmul(rows, right, False, True), node.shape, F32)
    return opset.matmul(left, right, swap_x, swap_y or isinstance(y, ops.Constant))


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


def _slice(node: ops.Slice, x: Value) -> Value:
    cut = [(axis, r) for axis, r in enumerate(node.ranges) if len(r) < node.x.shape[axis]]
    # Older compilers for 3720 refuse strides along several axes at once, so the last axis is cut from flat rows.
    if sum(r.step > 1 for _, r in cut) > 1 and cut[-1][0] == node.rank - 1:
        rows = as_type(_cut(x, cut[:-1]), (node.size // node.shape[-1], node.x.shape[-1]), node.dtype)
        return as_type(_cut(rows, [(1, cut[-1][1])]), node.shape, node.dtype)
    return _cut(x, cut)


def _cut(x: Value, ranges: list[tuple[int, range]]) -> Value:
    columns = zip(*((r.start, r[-1] + 1, r.step, axis) for axis, r in ranges), strict=True)
    return opset.slice(x, *map(_ints, columns))


def _reverse(node: ops.Reverse, x: Value) -> Value:
    for axis in node.axes:
        x = opset.gather(x, _constant(np.arange(node.shape[axis], dtype=np.int32)[::-1]), _ints(axis))
    return x


def _rms_norm(node: ops.RmsNorm, x: Value) -> Value:
    """Writes the norm as one op, so that no square is ever held in half precision."""
    axes = node.axes
    length = math.prod([node.shape[axis] for axis in axes])
    if node.rank > 3 and axes == (node.rank - 1,):  # At rank 4, the compiler for 3720 fails on the gain that follows.
        x, axes = as_type(x, (1, node.size // length, length), F32), (2,)
    unit = opset.normalize_l2(x, _ints(axes), node.epsilon * length, "add")
    return as_type(opset.multiply(unit, _float(length**0.5)), node.shape, F32)


def _upsample(node: ops.Upsample, x: Value) -> Value:
    before = node.x.shape
    if node.rank == 4 and before[:2] == node.shape[:2] and node.dtype == F32:
        sizes, axes = _ints(node.shape[2:]), _ints([2, 3])
        return opset.interpolate(
            x, sizes, "nearest", "sizes", coordinate_transformation_mode="asymmetric", nearest_mode="floor", axes=axes
        )
    shape = list(before)
    for axis in (axis for axis in range(node.rank) if before[axis] != node.shape[axis]):
        column = [math.prod(shape[: axis + 1]), 1, math.prod(shape[axis + 1 :])]
        x = opset.broadcast(
            as_type(x, column, node.dtype), _ints([column[0], node.shape[axis] // before[axis], column[2]])
        )
        shape[axis] = node.shape[axis]
    return as_type(x, shape, node.dtype)


def _transpose(node: ops.Transpose, x: Value) -> Value:
    """Writes a transpose. Above _PLAIN_RANK, it first merges the axes that move together."""
    order, shape = node.order, node.x.shape
    if node.rank <= _PLAIN_RANK:
        return opset.transpose(x, _ints(order))
    long_axes = [axis for axis in range(node.rank) if shape[axis] > 1]
    moved = [long_axes.index(axis) for axis in order if axis in long_axes]
    firsts = [axis for i, axis in enumerate(moved) if i == 0 or axis != moved[i - 1] + 1]
    runs = np.split([shape[axis] for axis in long_axes], sorted(firsts)[1:])
    merged = as_type(x, [int(run.prod()) for run in runs], node.dtype)
    return as_type(
        opset.transpose(merged, _ints([sorted(firsts).index(axis) for axis in firsts])), node.shape, node.dtype
    )


def _attention(node: ops.Attention, queries: Value, keys: Value, values: Value, bias: Value | None = None) -> Value:
    if node.keys.shape[1] < node.shape[1]:  # The compiler for 3720 does not broadcast keys over heads.
        keys, values = (opset.broadcast(x, _ints([*node.shape[:2], *list(x.shape)[2:]])) for x in (keys, values))
        if not _is_prompt_over_a_cache(node):  # Intel's compiler refuses many other shapes with groups as the batch.
            queries, keys, values = (_heads_merged(x, node.shape) for x in (queries, keys, values))
            bias = bias and _heads_merged(bias, node.shape)
    attended = opset.scaled_dot_product_attention(queries, keys, values, bias or _float(0), _float(1))
    return as_type(attended, node.shape, F32)


def _is_prompt_over_a_cache(node: ops.Attention) -> bool:
    """Whether many queries attend to a long cache. That is a tenth faster with its groups of heads as the batch."""
    is_cache = isinstance(node.values, ops.Transpose) and isinstance(node.values.x, ops.Concat)
    return is_cache and node.shape[2] >= 64 and node.keys.shape[2] >= 512


def _heads_merged(x: Value, result: Sequence[int]) -> Value:
    """Makes one axis of the groups and their heads, which `result` has first. A mask that all share stays as it is."""
    groups, heads, *matrix = x.shape
    if (groups, heads) == (1, 1):
        return x
    x = x if [groups, heads] == list(result[:2]) else opset.broadcast(x, _ints([*result[:2], *matrix]))
    return as_type(x, (1, result[0] * result[1], *matrix), F32)


def _fake_quantize(node: ops.FakeQuantize, x: Value, *ends: Value) -> Value:
    """Reshapes so that the ranges vary along axis 1, since the CPU device may assume that they do."""
    if list(x.shape) != list(node.shape):  # Unlike other ops, FakeQuantize does not broadcast its input.
        x = opset.broadcast(x, _ints(node.shape))
    axes = [axis for axis in range(node.rank) if any(end.shape[axis] > 1 for end in node.inputs[1:])]
    if axes not in ([], [1]):
        start, stop = axes[0], axes[-1] + 1
        shape = [math.prod(part) for part in (node.shape[:start], node.shape[start:stop], node.shape[stop:], ())]
        span = [n if start <= axis < stop else 1 for axis, n in enumerate(node.shape)]
        x = as_type(x, shape, F32)
        ends = tuple(_constant(np.broadcast_to(array_of(end), span).reshape(1, -1, 1, 1)) for end in node.inputs[1:])
    return as_type(opset.fake_quantize(x, *ends, node.levels), node.shape, F32)
