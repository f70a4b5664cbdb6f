"""Gives single ops the shapes that OpenVINO and Intel's compiler take.

Reshapes and broadcasts are written out here. The builders would fold them into constants and resident weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import array_of, norm_of_rows, unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape, long_axes

_PLAIN_RANK = 4  # A transpose up to this rank stays as it is.


def _reshaped(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else ops.Reshape(x, tuple(shape))


def _repeated(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else ops.Broadcast(x, shape)


def heads_as_rows(node: Node) -> Node | None:
    """Makes rows of the heads that share a swapped operand. Release 2026.0 refuses them otherwise, on any platform.

    For 3720, later releases also refuse them if the operand comes from a transpose.
    """
    match node:
        case ops.Matmul(Node(shape=(groups, heads, rows, features)) as x, y, (False, is_swapped)) if heads > 1:
            if y.shape[:-2] == (groups, 1) and (is_swapped or isinstance(unviewed(y, ops.Reshape), ops.Transpose)):
                return _reshaped(node.on(_reshaped(x, (groups, 1, heads * rows, features)), y), node.shape)
    return None


def scale_rows_by_head(node: Node) -> Node | None:
    """Scales the rows of attention's result before heads are merged into them. The compiler for 3720 fails after."""
    match node:
        case ops.Multiply(ops.Reshape() as x, factor) if isinstance(heads := unviewed(x, ops.Reshape), ops.Attention):
            if factor.shape == (*x.shape[:-1], 1) and x.shape[-1] == heads.shape[-1]:
                return _reshaped(node.on(heads, _reshaped(factor, (*heads.shape[:-1], 1))), node.shape)
    return None


def keys_for_each_head(node: Node) -> Node | None:
    """Repeats the keys and values that a group of heads shares, and then makes one axis of the groups and the heads.

    Intel's compiler refuses shared keys on 3720, and release 2026.0 does on any platform. It also refuses many shapes
    with the groups as the batch.
    """
    if not isinstance(node, ops.Attention) or node.keys.shape[1] >= node.shape[1]:
        return None
    groups, heads, _, _ = node.shape

    def for_each_head(x: Node) -> Node:
        return _repeated(x, (groups, heads, *x.shape[2:]))

    def merged(x: Node) -> Node:  # A mask that all heads share stays as it is.
        return x if x.shape[:2] == (1, 1) else _reshaped(for_each_head(x), (1, groups * heads, *x.shape[2:]))

    repeated = node.on(node.queries, for_each_head(node.keys), for_each_head(node.values), *node.inputs[3:])
    return _reshaped(node.on(*map(merged, repeated.inputs)), node.shape)


def merge_moved_axes(node: Node) -> Node | None:
    """Merges the axes that a transpose of a high rank moves together: order (0, 3, 4, 1, 2) becomes (0, 2, 1)."""
    if not isinstance(node, ops.Transpose) or node.rank <= _PLAIN_RANK:
        return None
    axes = long_axes(node.x.shape)
    moved = [axes.index(axis) for axis in node.order if axis in axes]
    firsts = [axis for i, axis in enumerate(moved) if i == 0 or axis != moved[i - 1] + 1]
    runs = np.split([node.x.shape[axis] for axis in axes], sorted(firsts)[1:])
    x, order = _reshaped(node.x, [int(run.prod()) for run in runs]), tuple(map(sorted(firsts).index, firsts))
    return None if x is node.x else _reshaped(ops.Transpose(x, order), node.shape)


def ranges_along_channels(node: Node) -> Node | None:
    """Makes a quantiser's ranges vary along axis 1, since OpenVINO's CPU device may assume that they do."""
    if not isinstance(node, ops.FakeQuantize):
        return None
    x, ends = _repeated(node.x, node.shape), node.inputs[1:]  # Unlike other ops, it does not broadcast its input.
    axes = [axis for axis in range(node.rank) if any(end.shape[axis] > 1 for end in ends)]
    if axes in ([], [1]):
        return None if x is node.x else node.on(x, *ends)
    start, stop = axes[0], axes[-1] + 1
    shape = [math.prod(part) for part in (node.shape[:start], node.shape[start:stop], node.shape[stop:], ())]
    span = [n if start <= axis < stop else 1 for axis, n in enumerate(node.shape)]
    columns = (ops.Constant(np.broadcast_to(array_of(end), span).reshape(1, -1, 1, 1)) for end in ends)
    return _reshaped(node.on(_reshaped(x, shape), *columns), node.shape)


def slice_flat_rows(node: Node) -> Node | None:
    """Cuts the last axis apart, from a matrix. Older compilers for 3720 refuse strides along several axes at once.

    Other platforms refuse some such slices too, such as the joined phases of an image whose side is odd.
    """
    if not isinstance(node, ops.Slice) or node.rank - 1 not in node.cut_axes:
        return None
    if sum(node.ranges[axis].step > 1 for axis in node.cut_axes) < 2:
        return None
    (*outer, last), length, rows = node.ranges, node.x.shape[-1], node.size // node.shape[-1]
    matrix = _reshaped(ops.Slice(node.x, (*outer, range(length))), (rows, length))
    return _reshaped(ops.Slice(matrix, (range(rows), last)), node.shape)


def rms_norm_of_rows(node: Node) -> Node | None:
    """Takes an RMS norm at rank 3. At a higher rank, the compiler for 3720 fails on the gain that follows.

    On other platforms, a batch of more than one is estimated to take up to twice as long at a higher rank.
    """
    if isinstance(node, ops.RmsNorm) and node.rank > 3 and node.axes == (node.rank - 1,):
        return norm_of_rows(node, node.x)
    return None


RULES = (
    heads_as_rows,
    scale_rows_by_head,
    keys_for_each_head,
    merge_moved_axes,
    ranges_along_channels,
    slice_flat_rows,
    rms_norm_of_rows,
)
