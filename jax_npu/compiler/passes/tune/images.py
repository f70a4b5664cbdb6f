"""Quicker forms of some layers of a network for images."""

import math
from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, laid_out, reshape, swap_last_axes
from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target

# The rules below apply within these bounds. Outside them, Intel's estimates show no steady gain.
_SMALLEST_WINDOW, _FEWEST_OUTPUTS, _IMAGE_SIDES = 7, 64, range(128, 257)
_POOLED_SIDES = range(5, 15)


def pixels_as_channels(node: Node, target: Target) -> Node | None:
    """Makes channels of each 2 by 2 pixels, ahead of a wide convolution with stride 2 over a colour image.

    The convolution then has a quarter of the taps, and fills the array's lanes. Another convolution moves the pixels,
    which is quicker than a transpose, and exact since its weights are 0 and 1.
    """
    match node:
        case ops.Convolution(x, ops.Constant(integers=None) | ops.Resident(), 1, strides=(2, 2), dilations=(1, 1)):
            outputs, channels, *window = node.y.shape
        case _:
            return None
    if channels not in (3, 4) or min(window) < _SMALLEST_WINDOW or outputs < _FEWEST_OUTPUTS:
        return None
    # After a quantiser, the convolution would lose its integer operand.
    if isinstance(x, ops.FakeQuantize) or not all(side in _IMAGE_SIDES for side in x.shape[2:]):
        return None
    picks = np.eye(target.lanes, 4 * channels).reshape(target.lanes, channels, 2, 2)
    blocks = replace(node, y=constant(picks), pads=tuple((0, length % 2) for length in x.shape[2:]))

    # Taps of zero make the window start and end at the edge of a block.
    lows = [low for low, _ in node.pads]
    zeros = [(low % 2, (low + n) % 2) for low, n in zip(lows, window, strict=True)]
    height, width = ((n + sum(both)) // 2 for n, both in zip(window, zeros, strict=True))

    def by_blocks(kernel: np.ndarray) -> np.ndarray:
        kernel = np.pad(kernel, [(0, 0), (0, 0), *zeros]).reshape(outputs, channels, height, 2, width, 2)
        kernel = kernel.transpose(0, 1, 3, 5, 2, 4).reshape(outputs, -1, height, width)
        return np.pad(kernel, [(0, 0), (0, target.lanes - 4 * channels), (0, 0), (0, 0)])

    pads = []
    for low, taps, before, after in zip(lows, (height, width), blocks.shape[2:], node.shape[2:], strict=True):
        start = (low + 1) // 2
        pads.append((start, after - 1 + taps - before - start))
        if not all(0 <= pad < taps for pad in pads[-1]):
            return None
    return replace(node, x=blocks, y=laid_out(node.y, by_blocks), pads=tuple(pads), strides=(1, 1))


def mean_by_axis(node: Node, target: Target) -> Node | None:
    """Averages a small image's rows and then its columns."""
    match node:
        case ops.ReduceMean(x, (2, 3)) if x.rank == 4 and all(side in _POOLED_SIDES for side in x.shape[2:]):
            return ops.ReduceMean(ops.ReduceMean(x, (2,)), (3,)) if target.is_slow_at_image_means else None
    return None


def instance_norm_by_rows(node: Node, target: Target) -> Node | None:
    """Moves the channels of an instance norm ahead of its pixels."""
    match node:
        case ops.LayerNorm(x, (first, *_) as axes) if axes == tuple(range(first, node.rank - 1)) and x.shape[-1] > 1:
            if target.is_slow_at_instance_norms:
                pixels = math.prod(x.shape[first:-1])
                rows = swap_last_axes(reshape(x, (x.size // pixels // x.shape[-1], pixels, x.shape[-1])))
                return reshape(swap_last_axes(replace(node, x=rows, axes=(2,))), node.shape)
    return None


RULES = (pixels_as_channels, mean_by_axis, instance_norm_by_rows)
