"""Gathers constant scales and shifts into one of each, right after the dot or convolution before them."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply, regrouped, reshape, unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_MAX, HALF_TINY


@np.errstate(all="ignore")
def merge(node: Node) -> Node | None:
    """Merges two shifts or two scales into one, and moves a scale ahead of a shift if it can then fold into weights."""
    match node:
        case ops.Add(ops.Add(x, ops.Constant(a)) as inner, ops.Constant(b)) if inner.users <= 1:
            return node.on(x, constant(shift)) if _fits(shift := a + b, a, b) else None
        case ops.Multiply(ops.Multiply(x, ops.Constant(a)) as inner, ops.Constant(b)) if inner.users <= 1:
            if _fits(scale := a * b, a, b, smallest=HALF_TINY):
                return node.on(x, constant(np.ones_like(scale) if np.allclose(scale, 1, 2e-7, 0) else scale))
        case ops.Multiply(ops.Add(x, ops.Constant(a)) as inner, ops.Constant(b)) if inner.users <= 1:
            # Scaling before shifting can cancel digits, which is worth it only if the scale then vanishes.
            if _absorbs(x, b) and _fits(shift := a * b, a, b):
                return add(multiply(x, node.y), constant(shift))
    return None


def _fits(merged: np.ndarray, a: np.ndarray, b: np.ndarray, smallest: float = 0) -> bool:
    """Whether a merged constant is no larger than the larger of its parts, and is in the range of half precision."""
    return merged.size <= max(a.size, b.size) and smallest <= np.abs(merged).max() <= HALF_MAX


def _absorbs(x: Node, scale: np.ndarray) -> bool:
    """Whether x is the result of a layer into whose weights the scale can fold."""
    while isinstance(x, ops.Multiply) and isinstance(x.y, ops.Constant):
        x = x.x
    return isinstance(x, ops.Layer) and isinstance(x.y, ops.Stored if scale.size == 1 else ops.Constant)


def before_reshape(node: Node) -> Node | None:
    """Moves a scale or a shift ahead of a reshape, such as the bias of a projection that is split into heads."""
    match node:
        case ops.Binary(ops.Reshape(x) as view, ops.Constant(value)) if isinstance(node, ops.Add | ops.Multiply):
            if view.users > 1 or view.shape != node.shape or isinstance(x, ops.Input):
                return None
            if (shape := regrouped(value.shape, view.shape, x.shape)) is not None:
                return reshape(node.on(x, constant(value.reshape(shape))), node.shape)
    return None


def before_transpose(node: Node) -> Node | None:
    """Turns `transpose(x) * c` into `transpose(x * c)`, so that the number c can fold into the weights."""
    match node:
        case ops.Multiply(ops.Transpose(x) as view, ops.Constant(size=1) as scale) if view.users <= 1:
            return None if isinstance(x, ops.Input) else view.on(multiply(x, scale))
    return None


def into_run_time_scale(node: Node) -> Node | None:
    """Turns `layer * s * 2**k`, which follows an int8 dot, into `layer * (s * 2**k)`, since `layer * s` is tiny."""
    match node:
        case ops.Multiply(ops.Multiply(x, scale) as inner, ops.Constant(scalar=float(number))) if inner.users <= 1:
            source = unviewed(x, ops.Multiply | ops.Reshape | ops.Transpose)
            is_small = scale.size < x.size and not isinstance(scale, ops.Constant)
            if is_small and isinstance(source, ops.Layer) and number > 1 and np.frexp(number)[0] == 0.5:
                return multiply(x, multiply(scale, number))
    return None


RULES = (merge, before_reshape, before_transpose, into_run_time_scale)
