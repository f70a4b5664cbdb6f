"""Folds scales and padding into the dots and convolutions beside them. With `affine`, this folds batch norm."""

import numpy as np

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import constant, multiply, pad, transpose, with_integers
from jax_npu.compiler.passes.affine import LAYERS, by_constant
from jax_npu.compiler.types import HALF_MAX

_SMALLEST_SAFE_WEIGHT = 2.0**-10  # With a largest weight below this, many others lose digits in half precision.


def scale_after(node: Node) -> Node | None:
    if not by_constant(node, "multiply"):
        return None
    layer, scale = node.inputs
    if not by_constant(layer, *LAYERS) or layer.users > 1:
        return None
    channels = -1 if layer.op == "matmul" else 1
    if layer.shape != node.shape or scale.size != scale.shape[channels]:
        return None
    factor = scale.value.reshape(-1) if layer.op == "matmul" else scale.value.swapaxes(0, 1)
    with np.errstate(all="ignore"):
        weights = layer.inputs[1].value * factor
    if not _SMALLEST_SAFE_WEIGHT <= max(weights.max(), -weights.min()) <= HALF_MAX:
        return None
    integers = layer.inputs[1].attrs.get("integers")
    return layer.on(layer.inputs[0], with_integers(constant(weights), integers and integers.scaled(factor)))


def scale_after_grouped(node: Node) -> Node | None:
    """OpenVINO would move this scale into a kernel that is not constant, and so scale it for its other users too."""
    if not by_constant(node, "multiply"):
        return None
    layer, scale = node.inputs
    if layer.attrs.get("groups", 1) == 1 or layer.inputs[1].op == "constant":
        return None
    if layer.shape != node.shape or scale.size != scale.shape[1]:
        return None
    return layer.on(layer.inputs[0], multiply(layer.inputs[1], transpose(scale, (1, 0, *range(2, scale.rank)))))


def padding_after_transpose(node: Node) -> Node | None:
    """An NHWC image is padded before it meets the first convolution, and so before it changes layout."""
    if node.op != "transpose" or (padded := node.inputs[0]).op != "pad" or padded.users > 1:
        return None
    order, widths = node.attrs["order"], padded.attrs["widths"]
    return pad(transpose(padded.inputs[0], order), [widths[axis] for axis in order], padded.attrs["value"])


def padding_before(node: Node) -> Node | None:
    if node.op != "convolution" or (padded := node.inputs[0]).op != "pad" or padded.attrs["value"] != 0:
        return None
    widths = np.array(padded.attrs["widths"])
    pads = widths[2:] + node.attrs["pads"]
    spans = (np.array(node.inputs[1].shape[2:]) - 1) * node.attrs["dilations"] + 1
    if widths[:2].any() or (pads >= spans[:, None]).any():
        return None
    return node.on(padded.inputs[0], node.inputs[1], pads=tuple(map(tuple, pads.tolist())))


RULES = (scale_after, scale_after_grouped, padding_after_transpose, padding_before)
