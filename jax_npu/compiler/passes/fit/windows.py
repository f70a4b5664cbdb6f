"""Turns the gradient of a convolution's kernel into a matmul.

JAX writes that gradient as a convolution whose window is a whole image. Intel's compiler cuts such a window into many
small ones, which it is slow to do, and which it refuses on 3720.
"""

import math
from itertools import product

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, pad, reshape, swap_last_axes, take_ranges, transpose
from jax_npu.compiler.ir.node import Node

_WIDEST_WINDOW = 11  # The NPU convolves with windows up to this size.
_MOST_PIXELS = 121  # Each pixel of the result costs a copy of the input.


def as_matmul(node: Node) -> Node | None:
    """Makes a row of what the window sees at each pixel of the result, if the window is wide and the pixels are few."""
    if not isinstance(node, ops.Convolution) or isinstance(node.y, ops.Stored):
        return None
    (batch, features, *pixels), window = node.shape, node.y.shape[2:]
    is_hard = max(window) > _WIDEST_WINDOW or max(node.dilations) > 1  # A stride becomes a dilation in the gradient.
    if not is_hard or math.prod(pixels) > min(math.prod(window), _MOST_PIXELS):
        return None
    x = pad(node.x, [(0, 0), (0, 0), *node.pads])
    along_axes = [
        [range(start, start + (length - 1) * dilation + 1, dilation) for start in range(0, count * stride, stride)]
        for count, stride, length, dilation in zip(pixels, node.strides, window, node.dilations, strict=True)
    ]
    seen = (take_ranges(x, [*map(range, x.shape[:2]), *ranges]) for ranges in product(*along_axes))
    groups, inner = node.groups, node.y.size // features
    rows = concat([reshape(part, (batch, groups * inner)) for part in seen], 0)
    by_group = transpose(reshape(rows, (rows.shape[0], groups, inner)), (1, 0, 2))
    sums = ops.Matmul(by_group, swap_last_axes(reshape(node.y, (groups, features // groups, inner))))
    by_pixel = reshape(sums, (groups, math.prod(pixels), batch, features // groups))
    return reshape(transpose(by_pixel, (2, 0, 3, 1)), node.shape)
