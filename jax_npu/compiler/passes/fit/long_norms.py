"""Turns a norm over many elements into a layer norm of rows, which is the only kind that Intel's compiler can split.

For any other kind, all the elements that share a statistic must fit in the NPU's local memory at once.
"""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, multiply, narrow, norm_of_rows, transpose
from jax_npu.compiler.ir.node import Node

_LONG = 2**16  # From this many elements for each statistic, a norm is rewritten.


def along_rows(node: Node) -> Node | None:
    """Moves the axes of a long layer norm to the end, and merges them."""
    if not isinstance(node, ops.LayerNorm) or node.length < _LONG:
        return None
    is_trailing = node.axes[0] == node.rank - len(node.axes)
    if is_trailing and node.rank <= 4 and node.axes[0] > 0:  # Intel's compiler reads this as a norm of rows already.
        return None
    # The last axis of an image holds its channels. They come first, as they do in the convolutions around the norm.
    inner = sorted(node.axes, key=lambda axis: axis != node.rank - 1 or is_trailing)
    order = [*(axis for axis in range(node.rank) if axis not in node.axes), *inner]
    return transpose(norm_of_rows(node, transpose(node.x, order)), np.argsort(order))


def rms_as_layer_norm(node: Node) -> Node | None:
    """Normalises x beside -x. The pair's mean is 0, so its deviation is the root mean square of x."""
    if not isinstance(node, ops.RmsNorm) or node.length < _LONG:
        return None
    axis = next(axis for axis in node.axes if node.shape[axis] > 1)
    pair = concat([node.x, multiply(node.x, -1)], axis)
    return narrow(ops.LayerNorm(pair, node.axes, node.epsilon), axis, 0, node.shape[axis])


RULES = (along_rows, rms_as_layer_norm)
