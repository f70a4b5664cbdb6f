"""Turns the gradient of a convolution's kernel into a matmul.

JAX writes that gradient as a convolution whose window is a whole image. Intel's compiler cuts such a window into many
small ones, which it is slow to do, and which it refuses on 3720.
"""

import math

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, narrow, pad, reshape, swap_last_axes, transpose
from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target

_MOST_PIXELS = 121  # Each pixel of the result costs a copy of the input.


def as_matmul(node: Node, target: Target) -> Node | None:
    """Makes a row of what a wide or dilated window sees at each pixel of the result, if those pixels are few."""
    if not isinstance(node, ops.Convolution) or isinstance(node.y, ops.Stored):
        return None
    (batch, features, *pixels), window = node.shape, node.y.shape[2:]
    # A layer's stride becomes a dilation in its gradient. The compiler takes no computed kernel of three axes at all.
    is_hard = max(window) > target.widest_window or max(node.dilations) > 1 or len(window) == 3
    if not is_hard or math.prod(pixels) > _MOST_PIXELS:
        return None
    groups, inner = node.groups, node.y.size // features
    by_group = transpose(reshape(_patches(node), (math.prod(pixels) * batch, groups, inner)), (1, 0, 2))
    sums = ops.Matmul(by_group, swap_last_axes(reshape(node.y, (groups, features // groups, inner))))
    by_pixel = reshape(sums, (groups, math.prod(pixels), batch, features // groups))
    return reshape(transpose(by_pixel, (2, 0, 3, 1)), node.shape)


def _patches(node: ops.Convolution) -> Node:
    """What the window sees, in the order of (*pixels, batch, channels, *window).

    It is cut along one axis at a time, since the compiler for 3720 refuses some slices with strides along two.
    """
    x = pad(node.x, [(0, 0), (0, 0), *node.pads])
    after = 1
    for axis, (length, span, padding, stride) in reversed(list(enumerate(node.along_pixels()))):
        x = reshape(x, (x.size // (length + padding) // after, length + padding, after))
        starts = range(0, node.shape[2 + axis] * stride, stride)
        x = concat([narrow(x, 1, start, start + span, node.dilations[axis]) for start in starts], 0)
        after *= x.shape[1]
    return x
