"""Writes in another form the single ops that Intel's compiler gets wrong."""

from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import (
    array_of,
    concat,
    constant,
    divide,
    elementwise,
    narrow,
    norm_of_rows,
    pad,
    reshape,
    take_ranges,
    transpose,
)
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_MAX
from jax_npu.target import Target


def unclamp_divisor(node: Node) -> Node | None:
    """convert_precision_to_fp16.cpp clamps a divisor, or the operand of its root, to at least 1e-4: a / -2 is a / 1e-4.

    It does the same to x in x ** -0.25. A root as the dividend is hidden too, since fuse_rms_norm.cpp takes
    `sqrt(sum(x * x)) / x` for its inverse.
    """
    if isinstance(node, ops.Power) and (exponent := node.y.scalar or 0) < 0 and exponent % 1:
        return None if (base := _unclamped(node.x)) is node.x else node.on(base, node.y)
    if not isinstance(node, ops.Divide):
        return None
    x, y = _unclamped(node.x) if isinstance(node.x, ops.Sqrt) else node.x, _unclamped(node.y)
    return None if (x, y) == node.inputs else node.on(x, y)


def _unclamped(x: Node) -> Node:
    match x:
        case ops.Constant() | ops.Unclamped() | ops.Sqrt(ops.Unclamped()):
            return x
        case ops.Sqrt(radicand):
            return x.on(ops.Unclamped(radicand))
    return ops.Unclamped(x)


def positive_power(node: Node) -> Node | None:
    """convert_power_to_mult.cpp makes x of x ** n for each whole n below 1. So x ** -n becomes (1 / x) ** n."""
    match node:
        case ops.Power(x, ops.Constant(scalar=float(exponent))) if exponent < 0 and exponent.is_integer():
            return divide(1, x) if exponent == -1 else elementwise(ops.Power, divide(1, x), -exponent)
        case ops.Power(_, ops.Constant(scalar=0.0)):
            return constant(np.broadcast_to(1, node.shape))
    return None


def long_sum_by_rows(node: Node) -> Node | None:
    """convert_reduce_to_pooling.cpp makes a sum a mean times its count in f16, which is infinite for 256 * 256 terms.

    It leaves a sum along the last axis alone.
    """
    if not isinstance(node, ops.ReduceSum) or node.x.size // node.size <= HALF_MAX or node.axes == (node.rank - 1,):
        return None
    order = [*(axis for axis in range(node.rank) if axis not in node.axes), *node.axes]
    rows = reshape(transpose(node.x, order), (node.size, node.x.size // node.size))
    return reshape(ops.ReduceSum(rows, (1,)), node.shape)


def whole_norm_as_row(node: Node) -> Node | None:
    """decompose_l2_ops.cpp drops the epsilon of an RMS norm over all axes, such as a vector's."""
    return norm_of_rows(node, node.x) if isinstance(node, ops.RmsNorm) and len(node.axes) == node.rank else None


def pad_before_max_pool(node: Node) -> Node | None:
    """handle_large_pads.cpp pads with zeros whatever exceeds half a window, also for a running maximum."""
    if isinstance(node, ops.MaxPool) and any(
        max(both) > n // 2 for both, n in zip(node.pads, node.window, strict=True)
    ):
        padded = pad(node.x, [(0, 0), (0, 0), *node.pads], float(np.finfo(F32).min))
        return replace(node, x=padded, pads=((0, 0),) * len(node.pads))
    return None


def drop_unpooled_tail(node: Node) -> Node | None:
    """adjust_maxpool_input_shape.cpp and handle_large_kernels.cpp take a lone window for its whole axis."""
    if not isinstance(node, ops.Pool) or not any(n == 1 < w for n, w in zip(node.shape[2:], node.window, strict=True)):
        return None
    axes = zip(node.x.shape[2:], node.shape[2:], node.window, node.strides, node.pads, strict=True)
    read = [min(length, (count - 1) * stride + window - low) for length, count, window, stride, (low, _) in axes]
    x = take_ranges(node.x, [*map(range, (*node.shape[:2], *read))])
    return None if x is node.x else node.on(x)


def unalign_constant_channels(node: Node, target: Target) -> Node | None:
    """optimize_slice_with_stride.cpp fills the lanes that a layer leaves spare with a constant that is joined to it.

    It always puts the constant last, and adds the bias to it. One more channel stops the match, and is sliced off.
    """
    match node:
        case ops.Pad(x, widths, fill) if len(padded := [axis for axis, both in enumerate(widths) if any(both)]) == 1:
            if 0 in widths[axis := padded[0]] and _fills_spare_lanes(x, axis, node, target.lanes):
                wider = [(low, high + (i == axis)) for i, (low, high) in enumerate(widths)]
                return narrow(pad(x, wider, fill), axis, 0, node.shape[axis])
        case ops.Concat((x, y), axis) if (array_of(x) is None) != (array_of(y) is None):
            if _fills_spare_lanes(x if array_of(x) is None else y, axis, node, target.lanes):
                return narrow(concat([x, y, narrow(y, axis, 0, 1)], axis), axis, 0, node.shape[axis])
    return None


def _fills_spare_lanes(x: Node, axis: int, joined: Node, lanes: int) -> bool:
    total = joined.shape[axis]
    is_channels = axis == 1 and x.rank == 4  # Along any other axis, views lie between the layer and the join.
    is_cut = total - x.shape[axis] < lanes or (isinstance(x, ops.Slice) and x.x.shape[axis] == total)
    return is_channels and is_cut and total % lanes == 0 and not isinstance(x, ops.Input)


def queries_first(node: Node) -> Node | None:
    """fuse_rope.cpp takes the second factor for the cosine, so q comes first in `cos * q + rotate_half(q) * sin`."""
    match node:
        case ops.Add(ops.Multiply(cos, q) as first, ops.Multiply(rotated, sin) as second) if cos is not q:
            if rotates_half(rotated, q) and cos.shape == sin.shape:
                return node.on(first.on(q, cos), second)
    return None


def rotates_half(node: Node, q: Node) -> bool:
    """Whether the node is `concat(-q[..., half:], q[..., :half])`."""
    match node:
        case ops.Concat((ops.Multiply(ops.Slice() as second, ops.Constant(scalar=-1.0)), ops.Slice() as first), axis):
            half, whole = q.shape[-1] // 2, [*map(range, q.shape[:-1])]
            wanted = [(*whole, range(half)), (*whole, range(half, q.shape[-1]))]
            return axis == q.rank - 1 and first.x is second.x is q and [first.ranges, second.ranges] == wanted
    return False


RULES = (
    unclamp_divisor,
    positive_power,
    long_sum_by_rows,
    whole_norm_as_row,
    pad_before_max_pool,
    drop_unpooled_tail,
    queries_first,
)
