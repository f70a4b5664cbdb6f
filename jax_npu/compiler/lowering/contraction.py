"""Dots and convolutions."""

import math
import re

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, Unsupported
from jax_npu.compiler.lowering.rules import Operands, lowers, require_floats
from jax_npu.compiler.program import Op
from jax_npu.compiler.read import asks_for_the_host
from jax_npu.compiler.types import F32

Pairs = list[tuple[int, int]]
_SMALLEST_PATCH = 8


def _require_default_precision(op: Op) -> None:
    require_floats(op, *op.inputs)
    if "HIGHEST" in str(op.attribute("precision_config")) and any(x.dtype == F32 for x in op.inputs):
        raise Unsupported("it asks for the highest precision")
    if (algorithm := op.attribute("algorithm")) is not None and not _is_one_narrow_pass(algorithm):
        raise Unsupported("it asks for a particular algorithm")
    if asks_for_the_host(op.operation):
        raise Unsupported("it asks to be computed on the host")


def _is_one_narrow_pass(algorithm: object) -> bool:
    """One pass over operands rounded to 16 bits, as the device does. `jax.nn.dot_product_attention` asks for it."""
    is_narrow = len(re.findall(r"hs_precision_type = b?f16,", str(algorithm))) == 2
    return is_narrow and "num_primitive_operations = 1," in str(algorithm)


@lowers("dot_general")
def _dot(op: Op, node: Operands) -> Node:
    _require_default_precision(op)
    numbers = hlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    sides = [
        (node(op.inputs[0]), numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (node(op.inputs[1]), numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    ]
    # Weights belong on the right. Otherwise the left is for an operand that is contracted along its last axis.
    left, right = ((x.op != "constant", x.rank - 1 in inner) for x, _, inner in sides)
    swapped = right > left
    (x, x_batch, x_inner), (y, y_batch, y_inner) = sides[::-1] if swapped else sides
    # Any order of the paired axes will do, so take the one that moves least.
    x_inner, y_inner = ([axes[i] for i in np.argsort(x_inner)] for axes in (x_inner, y_inner))
    x_free = [axis for axis in range(x.rank) if axis not in x_batch + x_inner]
    y_free = [axis for axis in range(y.rank) if axis not in y_batch + y_inner]
    batch, rows, columns = [x.shape[i] for i in x_batch], [x.shape[i] for i in x_free], [y.shape[i] for i in y_free]
    inner = math.prod(x.shape[axis] for axis in x_inner)

    stack = batch if len(batch) <= 2 else [math.prod(batch[:-1]), batch[-1]]
    x_rows = rows if not batch and 1 <= len(rows) <= 3 else [math.prod(rows)]
    x = nodes.reshape(nodes.transpose(x, x_batch + x_free + x_inner), [*stack, *x_rows, inner])
    y = nodes.reshape(nodes.transpose(y, y_batch + y_inner + y_free), [*stack, inner, math.prod(columns)])
    product = nodes.reshape(nodes.matmul(x, y), batch + rows + columns)
    if not swapped:
        return product
    axes, split = list(range(product.rank)), len(batch) + len(rows)
    return nodes.transpose(product, axes[: len(batch)] + axes[split:] + axes[len(batch) : split])


@lowers("convolution")
def _convolution(op: Op, node: Operands) -> Node:
    _require_default_precision(op)
    n = hlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    spatial = len(n.input_spatial_dimensions)
    if spatial > 3:
        raise Unsupported(f"it has {spatial} spatial axes")

    x = nodes.transpose(
        node(op.inputs[0]), [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions]
    )
    features = [n.kernel_output_feature_dimension, n.kernel_input_feature_dimension]
    kernel = nodes.transpose(node(op.inputs[1]), features + n.kernel_spatial_dimensions)
    kernel = nodes.reverse(kernel, (2 + i for i, flipped in enumerate(op.ints("window_reversal")) if flipped))
    groups = op.attribute("feature_group_count").value
    if (batch_groups := op.attribute("batch_group_count").value) > 1:
        x, groups = _batch_groups_as_features(x, batch_groups), batch_groups

    # The device convolves in two dimensions, and Intel's compiler unrolls a third.
    unit = (1,) * (2 - spatial)
    x, kernel = (nodes.reshape(y, (*y.shape[:2], *unit, *y.shape[2:])) for y in (x, kernel))
    strides, gaps, dilations = (
        unit + op.ints(k, [1] * spatial) for k in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    pads = [(0, 0)] * len(unit) + padding_of(op, spatial)
    if max(gaps) == 1:
        result = _direct(x, kernel, groups, pads, strides, dilations)
    else:
        result = _transposed(x, kernel, groups, pads, gaps, dilations)
        result = nodes.take_ranges(
            result, [range(0, n, s) for n, s in zip(result.shape, (1, 1, *strides), strict=True)]
        )

    order = [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions]
    return nodes.transpose(nodes.reshape(result, [op.shape[axis] for axis in order]), np.argsort(order))


def padding_of(op: Op, axes: int) -> Pairs:
    padding = op.attribute("padding")
    return [(0, 0)] * axes if padding is None else [(int(low), int(high)) for low, high in np.asarray(padding)]


def _batch_groups_as_features(x: Node, groups: int) -> Node:
    batch, channels, *pixels = x.shape
    grouped = nodes.reshape(x, (groups, batch // groups, channels * math.prod(pixels)))
    return nodes.reshape(nodes.transpose(grouped, (1, 0, 2)), (batch // groups, groups * channels, *pixels))


def _spans(kernel: Node, dilations: tuple[int, ...]) -> list[int]:
    return [(n - 1) * dilation + 1 for n, dilation in zip(kernel.shape[2:], dilations, strict=True)]


def _direct(
    x: Node, kernel: Node, groups: int, pads: Pairs, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Node:
    spans = _spans(kernel, dilations)
    if kernel.shape[2:] == strides and min(strides) >= _SMALLEST_PATCH and (groups, dilations) == (1, (1, 1)):
        return _on_patches(nodes.pad(x, [(0, 0), (0, 0), *pads]), kernel)
    # Intel's compiler refuses negative padding, so that is done apart, as is padding that a whole window fits into.
    inside = tuple(tuple(n if 0 <= n < span else 0 for n in both) for both, span in zip(pads, spans, strict=True))
    outside = [(low - own[0], high - own[1]) for (low, high), own in zip(pads, inside, strict=True)]
    x = nodes.pad(x, [(0, 0), (0, 0), *outside])
    pixels = [(x.shape[2 + i] + sum(inside[i]) - spans[i]) // strides[i] + 1 for i in range(len(spans))]
    attrs = {"groups": groups, "pads": inside, "strides": strides, "dilations": dilations}
    return Node("convolution", (x, kernel), (x.shape[0], kernel.shape[0], *pixels), attrs)


def _on_patches(x: Node, kernel: Node) -> Node:
    """A vision transformer's first layer. By Intel's estimate, a matmul does it many times faster."""
    (batch, channels, *pixels), (features, _, height, width) = x.shape, kernel.shape
    rows, columns = pixels[0] // height, pixels[1] // width
    whole = nodes.narrow(nodes.narrow(x, 2, 0, rows * height), 3, 0, columns * width)
    grid = nodes.transpose(nodes.reshape(whole, (batch, channels, rows, height, columns, width)), (0, 2, 4, 1, 3, 5))
    weights = nodes.swap_last_axes(nodes.reshape(kernel, (features, kernel.size // features)))
    product = nodes.matmul(nodes.reshape(grid, (batch, rows * columns, weights.shape[0])), weights)
    return nodes.transpose(nodes.reshape(product, (batch, rows, columns, features)), (0, 3, 1, 2))


def _transposed(
    x: Node, kernel: Node, groups: int, pads: Pairs, gaps: tuple[int, ...], dilations: tuple[int, ...]
) -> Node:
    """A convolution of an input with gaps. OpenVINO pads it to every overlap, and then crops."""
    spans = _spans(kernel, dilations)
    full = [(x.shape[2 + i] - 1) * gaps[i] + spans[i] for i in range(len(spans))]
    crops = [(span - 1 - low, span - 1 - high) for (low, high), span in zip(pads, spans, strict=True)]
    inside = tuple((low, high) if min(low, high) >= 0 else (0, 0) for low, high in crops)
    attrs = {"groups": groups, "pads": inside, "strides": gaps, "dilations": dilations}
    shape = (x.shape[0], kernel.shape[0], *(n - sum(crop) for n, crop in zip(full, inside, strict=True)))
    result = Node("transposed_convolution", (x, nodes.reverse(kernel, range(2, kernel.rank))), shape, attrs)
    rest = [(own[0] - low, own[1] - high) for own, (low, high) in zip(inside, crops, strict=True)]
    return nodes.pad(result, [(0, 0), (0, 0), *rest])
