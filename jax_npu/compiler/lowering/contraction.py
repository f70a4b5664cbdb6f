"""Dots and convolutions."""

import math
import re

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import asks_for_highest, contracted_axes, picked_from
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.read import asks_for_the_host
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape
from jax_npu.compiler.lowering.positions import positions_from
from jax_npu.compiler.lowering.rules import Operands, as_result, lowers, require_floats

Pairs = list[tuple[int, int]]
_SMALLEST_PATCH = 8


def _require_default_precision(op: Op) -> None:
    require_floats(*op.inputs)
    if asks_for_highest(op) and not op.waives_precision:
        raise Unsupported("it asks for the highest precision")
    if (algorithm := op.attribute("algorithm")) is not None and not _is_one_narrow_pass(algorithm):
        raise Unsupported("it asks for a particular algorithm")
    if asks_for_the_host(op.operation):
        raise Unsupported("it asks to be computed on the host")


def _is_one_narrow_pass(algorithm: object) -> bool:
    """Whether it is one pass over 16-bit operands, which the device does and `dot_product_attention` asks for."""
    is_narrow = len(re.findall(r"hs_precision_type = b?f16,", str(algorithm))) == 2
    return is_narrow and "num_primitive_operations = 1," in str(algorithm)


@lowers("dot_general")
def _dot(op: Op, node: Operands) -> Node:
    _require_default_precision(op)
    if experts := picked_from(op):
        return _by_experts(op, experts, node)
    numbers = hlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    sides = [
        (node(op.inputs[0]), numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (node(op.inputs[1]), numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    ]
    # A matmul's right operand should be the weights. If neither is, its left should be summed along its last axis.
    left, right = ((not isinstance(x, ops.Stored), x.rank - 1 in inner) for x, _, inner in sides)
    swapped = right > left
    (x, x_batch, x_inner), (y, y_batch, y_inner) = sides[::-1] if swapped else sides
    # Any order of the contracted axes gives the same result, so take the order that they already have in x.
    x_inner, y_inner = ([axes[i] for i in np.argsort(x_inner)] for axes in (x_inner, y_inner))
    x_free = [axis for axis in range(x.rank) if axis not in x_batch + x_inner]
    y_free = [axis for axis in range(y.rank) if axis not in y_batch + y_inner]
    batch, rows, columns = [x.shape[i] for i in x_batch], [x.shape[i] for i in x_free], [y.shape[i] for i in y_free]
    inner = math.prod(x.shape[axis] for axis in x_inner)

    stack = batch if len(batch) <= 2 else [math.prod(batch[:-1]), batch[-1]]
    x_rows = rows if not batch and 1 <= len(rows) <= 3 else [math.prod(rows)]
    x = builders.reshape(builders.transpose(x, x_batch + x_free + x_inner), [*stack, *x_rows, inner])
    y = builders.reshape(builders.transpose(y, y_batch + y_inner + y_free), [*stack, inner, math.prod(columns)])
    # An einsum may only scale, as "bthd,td->bthd" does. Intel's compiler would make a layer for each t and d.
    only_scales = inner == 1 and math.prod(batch) > 1 and 1 in (x.shape[-2], y.shape[-1])
    product = builders.reshape(builders.multiply(x, y) if only_scales else ops.Matmul(x, y), batch + rows + columns)
    if not swapped:
        return product
    axes, split = list(range(product.rank)), len(batch) + len(rows)
    return builders.transpose(product, axes[: len(batch)] + axes[split:] + axes[len(batch) : split])


def _by_experts(op: Op, stack: Op, node: Operands) -> Node:
    """The dot stands for its gather too. Placed by itself, that would stay on the host, and its result would cross."""
    x, gather = op.inputs
    matrices = builders.swap_last_axes(node(stack)) if contracted_axes(op)[1] == [2] else node(stack)
    experts = positions_from(gather.inputs[1], stack.shape[0] - 1, 1, node)
    return ops.Covers(ops.Matmul(node(x), ops.Take(matrices, experts, 0)), (gather,))


@lowers("convolution")
def _convolution(op: Op, node: Operands) -> Node:
    _require_default_precision(op)
    n = hlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    spatial = len(n.input_spatial_dimensions)
    if spatial > 3:
        raise Unsupported(f"it has {spatial} spatial axes")

    layout = [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions]
    x = builders.transpose(node(op.inputs[0]), layout)
    features = [n.kernel_output_feature_dimension, n.kernel_input_feature_dimension]
    kernel = builders.transpose(node(op.inputs[1]), features + n.kernel_spatial_dimensions)
    kernel = builders.reverse(kernel, (2 + i for i, flipped in enumerate(op.ints("window_reversal")) if flipped))
    groups = op.attribute("feature_group_count").value
    if (batch_groups := op.attribute("batch_group_count").value) > 1:
        x, groups = _batch_groups_as_features(x, batch_groups), batch_groups

    # The device convolves in two dimensions, and Intel's compiler unrolls a third.
    unit = (1,) * (2 - spatial)
    x, kernel = (builders.reshape(y, (*y.shape[:2], *unit, *y.shape[2:])) for y in (x, kernel))
    strides, gaps, dilations = (
        unit + op.ints(k, [1] * spatial) for k in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    pads = [(0, 0)] * len(unit) + padding_of(op, spatial)
    if max(gaps) == 1:
        result = _direct(x, kernel, groups, pads, strides, dilations)
    else:
        result = _transposed(x, kernel, groups, pads, gaps, dilations)
        result = builders.take_ranges(
            result, [range(0, n, s) for n, s in zip(result.shape, (1, 1, *strides), strict=True)]
        )

    order = [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions]
    return as_result(result, op, order)


def padding_of(op: Op, axes: int) -> Pairs:
    padding = op.attribute("padding")
    return [(0, 0)] * axes if padding is None else [(int(low), int(high)) for low, high in np.asarray(padding)]


def _batch_groups_as_features(x: Node, groups: int) -> Node:
    batch, channels, *pixels = x.shape
    grouped = builders.reshape(x, (groups, batch // groups, channels * math.prod(pixels)))
    return builders.reshape(builders.transpose(grouped, (1, 0, 2)), (batch // groups, groups * channels, *pixels))


def _spans(kernel: Node, dilations: Shape) -> list[int]:
    return [(n - 1) * dilation + 1 for n, dilation in zip(kernel.shape[2:], dilations, strict=True)]


def _direct(x: Node, kernel: Node, groups: int, pads: Pairs, strides: Shape, dilations: Shape) -> Node:
    spans = _spans(kernel, dilations)
    if kernel.shape[2:] == strides and min(strides) >= _SMALLEST_PATCH and (groups, dilations) == (1, (1, 1)):
        return _on_patches(builders.pad(x, [(0, 0), (0, 0), *pads]), kernel)
    # Pad in a separate op if the padding is as wide as the window, or is negative, which Intel's compiler refuses.
    inside = tuple((low * (0 <= low < n), high * (0 <= high < n)) for (low, high), n in zip(pads, spans, strict=True))
    outside = [(low - own[0], high - own[1]) for (low, high), own in zip(pads, inside, strict=True)]
    return ops.Convolution(builders.pad(x, [(0, 0), (0, 0), *outside]), kernel, groups, inside, strides, dilations)


def _on_patches(x: Node, kernel: Node) -> Node:
    """Computes a vision transformer's first layer as a matmul, which Intel estimates to be many times faster."""
    (batch, channels, *pixels), (features, _, height, width) = x.shape, kernel.shape
    rows, columns = pixels[0] // height, pixels[1] // width
    whole = builders.narrow(builders.narrow(x, 2, 0, rows * height), 3, 0, columns * width)
    grid = builders.transpose(
        builders.reshape(whole, (batch, channels, rows, height, columns, width)), (0, 2, 4, 1, 3, 5)
    )
    weights = builders.swap_last_axes(builders.reshape(kernel, (features, kernel.size // features)))
    product = ops.Matmul(builders.reshape(grid, (batch, rows * columns, weights.shape[0])), weights)
    return builders.transpose(builders.reshape(product, (batch, rows, columns, features)), (0, 3, 1, 2))


def _transposed(x: Node, kernel: Node, groups: int, pads: Pairs, gaps: Shape, dilations: Shape) -> Node:
    """Convolves an input that has gaps. OpenVINO computes every overlap with the kernel, and then crops."""
    spans = _spans(kernel, dilations)
    crops = [(span - 1 - low, span - 1 - high) for (low, high), span in zip(pads, spans, strict=True)]
    inside = tuple((low, high) if min(low, high) >= 0 else (0, 0) for low, high in crops)
    result = ops.TransposedConvolution(
        x, builders.reverse(kernel, range(2, kernel.rank)), groups, inside, gaps, dilations
    )
    rest = [(own[0] - low, own[1] - high) for own, (low, high) in zip(inside, crops, strict=True)]
    return builders.pad(result, [(0, 0), (0, 0), *rest])
