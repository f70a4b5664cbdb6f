"""Does for weights that are inputs what Intel's compiler does only for constants: lays them out for the fast array."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import (
    broadcast,
    concat,
    constant,
    is_made_of_weights,
    laid_out,
    narrow,
    pad,
    reshape,
    transpose,
    unviewed,
)
from jax_npu.compiler.ir.graph import Rule, nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import CHANNELS_FIRST, CHANNELS_LAST, NO_PADS, long_axes, sides_of
from jax_npu.target import Target

# `y + bias` and `y * gain` become layers only if y is at least this large. A smaller y gains nothing.
_FEWEST_ROWS, _FEWEST_ELEMENTS = 16, 1 << 14
_CHANNELS_OF_A_GROUP = 64  # Fewer and wider groups are faster up to about this width, despite their zeros.


def bias_on_rows(node: Node) -> Node | None:
    """Makes a dense layer with a bias two-dimensional. At another rank the bias can take five times the dot's time."""
    match node:
        case ops.Add(ops.Matmul(x, weights, (False, _)) as layer, bias) if layer.users <= 1:
            outputs = layer.shape[-1]
            is_dense = weights.rank == 2 < x.rank and not isinstance(weights, ops.Constant)
            if is_dense and is_made_of_weights(bias) and bias.size == bias.shape[-1] == outputs < layer.size:
                rows = layer.on(reshape(x, (layer.size // outputs, x.shape[-1])), weights)
                return reshape(node.on(rows, reshape(bias, (1, outputs))), node.shape)
    return None


def bias_by_a_layer(node: Node, target: Target) -> Node | None:
    """Turns `y + bias` into `y + ones @ bias`. The compiler would copy the bias to memory once for each row."""
    if not isinstance(node, ops.Add) or (axis := _axis_of_channels(node)) is None:
        return None
    column, dims = reshape(node.y, (node.y.size, 1)), (node.y.size, target.lanes)
    if isinstance(column, ops.Resident):
        weights: Node = replace(column, dims=dims, strides=(column.strides[0], 0))
    else:
        weights = broadcast(column, dims)
    shape = [target.lanes if i == axis else n for i, n in enumerate(node.shape)]
    shares = constant(np.broadcast_to(np.float32(1 / target.lanes), shape))
    if axis < node.rank - 1:
        return node.on(node.x, _pointwise(shares, reshape(weights, (*dims, 1, 1)), groups=1))
    # The sum of two full matrices is slower still if their rows do not fill the lanes.
    return None if node.y.size % target.lanes else node.on(node.x, ops.Matmul(shares, weights, (False, True)))


def gain_by_a_layer(node: Node) -> Node | None:
    """Turns `y * gain` into a depthwise convolution, since a product that broadcasts runs on the slow cores."""
    if not isinstance(node, ops.Multiply) or (axis := _axis_of_channels(node)) is None:
        return None
    channels = node.y.size
    kernel = reshape(node.y, (channels, 1, 1, 1))
    if axis < node.rank - 1:
        return _pointwise(node.x, kernel, channels)
    image = transpose(reshape(node.x, (1, *sides_of(node.size // channels), channels)), CHANNELS_FIRST)
    return reshape(transpose(_pointwise(image, kernel, channels), CHANNELS_LAST), node.shape)


def _axis_of_channels(node: ops.Binary) -> int | None:
    """The axis of channels, if the second operand is a resident vector along that axis and the first is large."""
    x, vector = node.x, node.y
    axes = long_axes(vector.shape)
    if x.shape != node.shape or len(axes) != 1 or not (axes[0] == x.rank - 1 or (axes[0], x.rank) == (1, 4)):
        return None
    if x.size < max(_FEWEST_ELEMENTS, _FEWEST_ROWS * vector.size):
        return None
    is_resident = is_made_of_weights(vector) and any(isinstance(leaf, ops.Resident) for leaf in nodes_of([vector]))
    return axes[0] if is_resident and not is_made_of_weights(x) else None


def _pointwise(x: Node, kernel: Node, groups: int) -> Node:
    return ops.Convolution(x, kernel, groups, NO_PADS, (1, 1), (1, 1))


def merge_groups(node: Node) -> Node | None:
    """Merges the narrow groups of a convolution, as ResNeXt has them, with zeros between their channels."""
    match node:
        case ops.Convolution(_, ops.Resident(shape=(outputs, inputs, _, _)) as kernel, groups):
            merged = math.gcd(groups, _CHANNELS_OF_A_GROUP // inputs or 1)
            if inputs == 1 or merged == 1:
                return None
            is_own = np.arange(outputs)[:, None] // (outputs // groups) % merged == np.arange(merged * inputs) // inputs
            blocks = laid_out(kernel, lambda w: np.tile(w, (1, merged, 1, 1)) * is_own[:, :, None, None])
            return replace(node, y=blocks, groups=groups // merged)
    return None


def zeros_for_dilation(node: Node, target: Target) -> Node | None:
    """Writes out a slightly dilated kernel with its zeros. The compiler would convolve once for each tap."""
    if not isinstance(node, ops.Convolution) or not isinstance(node.y, ops.Resident) or max(node.dilations) == 1:
        return None
    spans = [span for _, span, _, _ in node.along_pixels()]
    if max(spans) > target.widest_window:
        return None

    def spaced(kernel: np.ndarray) -> np.ndarray:
        wide = np.zeros((*kernel.shape[:2], *spans), kernel.dtype)
        wide[tuple(slice(None, None, step) for step in (1, 1, *node.dilations))] = kernel
        return wide

    return replace(node, y=laid_out(node.y, spaced), dilations=(1,) * len(spans))


def depth_as_channels(node: Node) -> Node | None:
    """Makes a convolution of volumes one of their slices, each with the slices in its window as more channels.

    Intel's compiler refuses a three-dimensional kernel that is not constant.
    """
    match node:
        case ops.Convolution(x, y, groups=1, rank=5) if isinstance(unviewed(y, ops.Reordering), ops.Resident):
            outputs, inputs, taps, *window = y.shape
            (batch, _, depth, *pixels), stride, dilation = node.shape, node.strides[0], node.dilations[0]
        case _:
            return None
    volume = pad(transpose(x, (0, 2, 3, 4, 1)), [(0, 0), node.pads[0], (0, 0), (0, 0), (0, 0)])
    starts = range(0, taps * dilation, dilation)
    slices = (narrow(volume, 1, start, start + (depth - 1) * stride + 1, stride) for start in starts)
    stacked = concat([reshape(each, (batch * depth, *x.shape[3:], inputs)) for each in slices], 3)
    kernel = laid_out(node.y, lambda w: w.swapaxes(1, 2).reshape(outputs, taps * inputs, *window))
    flat = ops.Convolution(
        transpose(stacked, CHANNELS_FIRST), kernel, 1, node.pads[1:], node.strides[1:], node.dilations[1:]
    )
    return transpose(reshape(transpose(flat, CHANNELS_LAST), (batch, depth, *pixels, outputs)), (0, 4, 1, 2, 3))


def kernel_by_pixels(node: Node) -> Node | None:
    """Lays a kernel out as (outputs, *window, inputs), which the NPU reads without moving it."""
    match node:
        case ops.Convolution(x, ops.Resident(shape=(_, inputs, *window)) as kernel) if min(inputs, max(window)) > 1:
            last = transpose(kernel, (0, *range(2, kernel.rank), 1))
            return node.on(x, ops.Transpose(last, (0, kernel.rank - 1, *range(1, kernel.rank - 1))))
    return None


def rules(target: Target) -> list[Rule]:
    add_bias, dilate = (partial(rule, target=target) for rule in (bias_by_a_layer, zeros_for_dilation))
    return [bias_on_rows, add_bias, gain_by_a_layer, depth_as_channels, merge_groups, dilate, kernel_by_pixels]
