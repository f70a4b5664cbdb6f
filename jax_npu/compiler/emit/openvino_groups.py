"""Rewrites dense layers whose weights are int4 with a scale, and perhaps an offset, for each group of inputs.

Given the plain form, Intel's compiler makes one matmul for each group, or widens the weights to f16 on its slow cores.
With zero points as inputs it may never finish, so `(q - zero) * s` becomes `q * s + offset`, with `offset = -zero * s`.
This works on OpenVINO's nodes, since weights that `freeze` compresses are still floats in the device graph.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_integers import scaled_afterwards
from jax_npu.compiler.emit.openvino_ops import Value, as_type, constant
from jax_npu.compiler.ir.types import F32, sides_of
from jax_npu.target import Target

NO_WEIGHT = "no_weight"  # Marks a constant that a report does not count among the weights.
_MOST_ROWS = 8  # The work of `_by_pixels` grows with x's rows. From about twelve, `_widened` is quicker.
_PIXELS = 16  # The array multiplies 4 x 4 pixels at once, so this many cost no more than one.
_MOST_WIDENED_IN_PLACE = 1 << 22  # The most weights that the NPU widens without a pass through main memory.
_HEADROOM = 16.0  # The integers are divided by this, so that a group's sum stays in f16's range before its scale.


class _Weights(NamedTuple):
    """`levels * scales + offsets`. The shapes are (outputs, groups, group) and (outputs, groups, 1), or reshapes."""

    levels: Value  # A port or a constant of int4.
    scales: Value
    offsets: Value | None


def by_groups(matmul: Value, target: Target) -> Value:
    """A faster form of the layer if it has such weights, and else the layer itself."""
    if matmul.get_type_name() != "MatMul" or matmul.get_attributes() != {"transpose_a": False, "transpose_b": True}:
        return matmul
    x, y = _inputs(matmul)
    if len(y.shape) != 2 or not (weights := _weights_of(y)):
        return matmul
    (outputs, inputs), group = y.shape, list(weights.levels.shape)[-1]
    rows, is_constant = math.prod(x.shape) // inputs, _is(weights.levels, "Constant")
    if inputs % group or (group == inputs and (is_constant or weights.offsets is None)):
        return matmul
    x = as_type(x, (rows, inputs), F32)
    if rows <= _MOST_ROWS and group < inputs and not group % target.lanes and not outputs % target.lanes:
        product = _by_pixels(x, weights, outputs, group, target)
    elif is_constant:
        return matmul
    else:
        product = scaled_afterwards(_widened(x, weights, outputs, group), target)
    if weights.offsets is not None:  # x @ offsets.T needs only the sum of x over each group.
        sums = opset.matmul(x, _membership(inputs // group, group), False, True)
        offsets = as_type(weights.offsets, (outputs, inputs // group), F32)
        product = opset.add(product, opset.matmul(sums, offsets, False, True))
    return as_type(product, list(matmul.shape), F32)


def _by_pixels(x: Value, weights: _Weights, outputs: int, group: int, target: Target) -> Value:
    """The *pixel form*: each row of x becomes a small image, whose pixels each hold one group, and zeros elsewhere.

    A 1 x 1 convolution with the integers then gives each group's sum in its own pixel, and a depthwise convolution
    whose window is that image scales the sums and adds them. Many groups are taken in several such images.
    """
    rows, inputs = x.shape
    scales, parts, first = as_type(weights.scales, (outputs, inputs // group), F32), [], 0
    while pixels := min(_PIXELS, inputs // group - first):
        pixels -= max(sides_of(pixels)) > target.widest_window  # 13 x 1 is too wide a window, so it takes 12.
        (width, height), start, stop = sides_of(pixels), first * group, (first + pixels) * group
        channels = as_type(_columns(x, start, stop), (1, rows, 1, stop - start), F32)
        image = opset.multiply(channels, _membership(pixels, group, 1, 1))
        image = opset.transpose(as_type(image, (1, rows * height, width, stop - start), F32), [0, 3, 1, 2])
        levels = opset.convert(_kernel(weights.levels, outputs, start, stop), F32)
        kernel = opset.multiply(levels, constant(1 / _HEADROOM))
        sums = opset.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        window = as_type(_columns(scales, first, first + pixels), (outputs, 1, 1, height, width), F32)
        parts.append(opset.group_convolution(sums, window, [height if rows > 1 else 1, 1], [0, 0], [0, 0], [1, 1]))
        first += pixels
    # A pool of one pixel changes nothing, and applies the factor for free. Without it, Intel's compiler would multiply
    # the scales by the factor in each call.
    total = opset.avg_pool(reduce(opset.add, parts), [1, 1], [0, 0], [0, 0], [1, 1], False)
    return as_type(opset.transpose(opset.multiply(total, constant(_HEADROOM)), [0, 2, 3, 1]), (rows, outputs), F32)


def _widened(x: Value, weights: _Weights, outputs: int, group: int) -> Value:
    """`x @ (levels * scales).T` as one matmul, for which the slow cores first convert the weights to f16.

    A large matrix then passes through main memory. It takes fewer transfers in the shape (outputs * groups, group).
    """
    inputs = x.shape[1]
    leading = [-1] if group == inputs or outputs * inputs > _MOST_WIDENED_IN_PLACE else [outputs, -1]
    levels = opset.convert(opset.reshape(weights.levels, [*leading, group], False), F32)
    floats = opset.multiply(levels, opset.reshape(weights.scales, [*leading, 1], False))
    return opset.matmul(x, as_type(floats, (outputs, inputs), F32), False, True)


def _weights_of(y: Value) -> _Weights | None:
    """Takes apart `Convert(levels) * scales + offsets`, or `(Convert(levels) - zero) * scales` of constants."""
    offsets = zero = None
    if _is(y := _unviewed(y), "Add"):
        y, offsets = _inputs(y)
    if not _is(y, "Multiply"):
        return None
    floats, scales = sorted(_inputs(y), key=lambda each: -math.prod(each.shape))
    if _is(floats, "Subtract"):
        floats, zero = _inputs(floats)
    levels = _inputs(floats)[0] if _is(floats, "Convert") else floats
    if levels.get_element_type() != ov.Type.i4 or list(levels.shape) != list(y.shape):
        return None
    shape = [*list(y.shape)[:-1], 1]
    if _is(levels, "Constant") and offsets is None and list(scales.shape)[-1:] == [1] and _is(scales, "Constant"):
        values = np.broadcast_to(scales.data, shape)
        if zero is None:
            return _Weights(levels, constant(values), None)
        zeros = _unviewed(zero)
        if not _is(zeros, "Constant") or list(zeros.shape)[-1:] != [1]:
            return None
        return _Weights(levels, constant(values), constant(-zeros.get_data(dtype=F32, copy=True) * values))
    is_by_group = all(list(each.shape) == shape for each in (scales, offsets) if each is not None)
    return _Weights(levels, scales, offsets) if is_by_group and zero is None and _is(levels, "Parameter") else None


def _kernel(levels: Value, outputs: int, start: int, stop: int) -> Value:
    """The levels of these inputs, as (outputs, inputs, 1, 1)."""
    if not _is(levels, "Constant"):
        return _columns(opset.reshape(levels, [outputs, -1, 1, 1], False), start, stop)
    tensor = ov.Tensor(ov.Type.i4, ov.Shape([outputs, stop - start, 1, 1]))
    pairs = levels.data.view(np.uint8).reshape(outputs, -1)[:, start // 2 : stop // 2]
    tensor.data.view(np.uint8).reshape(outputs, -1)[:] = pairs
    return ov.op.Constant(tensor)


def _membership(groups: int, group: int, *leading: int) -> Value:
    """For each group, ones at its inputs and zeros at the others."""
    mask = constant(np.repeat(np.eye(groups), group, 1).reshape(*leading, groups, -1))
    mask.get_rt_info()[NO_WEIGHT] = True
    return mask


def _columns(x: Value, start: int, stop: int) -> Value:
    return x if stop - start == x.shape[1] else opset.slice(x, [start], [stop], [1], [1])


def _unviewed(x: Value) -> Value:
    return _unviewed(_inputs(x)[0]) if x.get_type_name() in ("Convert", "Reshape") else x


def _inputs(x: Value) -> list[Any]:
    return [each.get_node() for each in x.input_values()]


def _is(x: Value, kind: str) -> bool:
    return bool(x.get_type_name() == kind)
