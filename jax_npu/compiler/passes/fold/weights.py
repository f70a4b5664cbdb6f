"""Folds scales and padding into the dots and convolutions beside them. With `affine`, this folds batch norm."""

from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, multiply, pad, transpose, with_integers
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_MAX

SMALLEST_SAFE_WEIGHT = 2.0**-10  # With a largest weight below this, many others lose digits in half precision.


def scale_after(node: Node) -> Node | None:
    """Folds a scale of a layer's output channels into its weights, if half precision can hold the product."""
    match node:
        case ops.Multiply(ops.Layer(x, ops.Constant(weights, integers)) as layer, ops.Constant(scale)):
            is_dot = isinstance(layer, ops.Matmul)
            if layer.users > 1 or layer.shape != node.shape or scale.size != scale.shape[-1 if is_dot else 1]:
                return None
            factor = scale.reshape(-1) if is_dot else scale.swapaxes(0, 1)
            with np.errstate(all="ignore"):
                scaled = weights * factor
            if SMALLEST_SAFE_WEIGHT <= max(scaled.max(), -scaled.min()) <= HALF_MAX:
                return layer.on(x, with_integers(constant(scaled), integers and integers.scaled(factor)))
    return None


def number_after(node: Node) -> Node | None:
    """Folds a number that scales a layer's result into the device copy of its weights, if f16 can hold the product."""
    match node:
        case ops.Multiply(ops.Layer(x, ops.Resident() as weights) as layer, ops.Constant(scalar=float(scale))):
            scale *= weights.scale
            is_alone = max(layer.users, weights.users) <= 1
            if weights.has_floats and is_alone and scale and _holds_product(weights.magnitudes.largest, abs(scale)):
                return layer.on(x, replace(weights, scale=scale))
    return None


def _holds_product(largest: ops.Magnitude, scale: float) -> bool:
    least, most = 2 * SMALLEST_SAFE_WEIGHT / scale, HALF_MAX / 16 / scale
    if largest.value < least:
        # Tiny weights skip the fold until they reach 1, so that a LoRA adapter that grows from 0 keeps its plan.
        least = max(least, 1)
    return largest.reaches(least) and not largest.reaches(most)


def scale_after_grouped(node: Node) -> Node | None:
    """Moves a scale of a grouped convolution's channels onto its kernel, if that is not constant.

    OpenVINO would otherwise move the scale itself, and wrongly scale the kernel for its other users too.
    """
    match node:
        case ops.Multiply(ops.Convolving(x, kernel, groups) as layer, ops.Constant() as scale) if groups > 1:
            if not isinstance(kernel, ops.Constant) and layer.shape == node.shape and scale.size == scale.shape[1]:
                return layer.on(x, multiply(kernel, transpose(scale, (1, 0, *range(2, scale.rank)))))
    return None


def padding_after_transpose(node: Node) -> Node | None:
    """Pads after a transpose, so that the padding of an NHWC image comes next to the convolution that reads it."""
    match node:
        case ops.Transpose(ops.Pad(x, widths, fill) as padded, order) if padded.users <= 1:
            return pad(transpose(x, order), [widths[axis] for axis in order], fill)
    return None


def padding_before(node: Node) -> Node | None:
    """Lets a convolution pad its pixels with zeros itself, unless a window would then lie wholly in the padding."""
    match node:
        case ops.Convolution(ops.Pad(x, ((0, 0), (0, 0), *widths), fill=0.0)):
            pads = np.add(widths, node.pads).tolist()
            if all(max(both) < span for both, (_, span, _, _) in zip(pads, node.along_pixels(), strict=True)):
                return replace(node, x=x, pads=tuple(map(tuple, pads)))
    return None


RULES = (scale_after, number_after, scale_after_grouped, padding_after_transpose, padding_before)
