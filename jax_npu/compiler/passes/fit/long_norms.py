"""Turns a norm over many elements into a layer norm of rows, which is the only kind that Intel's compiler can split.

For any other kind, all the elements that share a statistic must fit in the NPU's local memory at once.
"""

import math
from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, multiply, narrow, reshape, transpose
from jax_npu.compiler.ir.node import Node

_LONG = 2**16  # From this many elements for each statistic, a norm is rewritten.


def along_rows(node: Node) -> Node | None:
    """Moves the axes of a long layer norm to the end, and merges them."""
    if not isinstance(node, ops.LayerNorm) or (length := _length(node)) < _LONG or _is_along_rows(node):
        return None
    # The last axis of an image holds its channels. They come first, as they do in the convolutions around the norm.
    inner = sorted(node.axes, key=lambda axis: axis != node.rank - 1 or _is_trailing(node))
    order = [*(axis for axis in range(node.rank) if axis not in node.axes), *inner]
    moved = transpose(node.x, order)
    rows = replace(node, x=reshape(moved, (1, node.size // length, length)), axes=(2,))
    return transpose(reshape(rows, moved.shape), np.argsort(order))


def rms_as_layer_norm(node: Node) -> Node | None:
    """Normalises x beside -x. The pair's mean is 0, so its deviation is the root mean square of x."""
    if not isinstance(node, ops.RmsNorm) or _length(node) < _LONG:
        return None
    axis = next(axis for axis in node.axes if node.shape[axis] > 1)
    pair = concat([node.x, multiply(node.x, -1)], axis)
    return narrow(ops.LayerNorm(pair, node.axes, node.epsilon), axis, 0, node.shape[axis])


def _length(node: ops.Norm) -> int:
    return math.prod(node.shape[axis] for axis in node.axes)


def _is_trailing(node: ops.Norm) -> bool:
    return node.axes[0] == node.rank - len(node.axes)


def _is_along_rows(node: ops.Norm) -> bool:
    """Whether Intel's compiler reads the norm as one of rows already."""
    return _is_trailing(node) and node.rank <= 4 and node.axes[0] > 0


RULES = (along_rows, rms_as_layer_norm)
