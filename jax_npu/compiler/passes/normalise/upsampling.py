"""Recognises nearest-neighbour upsampling, as `jax.image.resize` and `jnp.repeat` spell it."""

import math

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import axis_groups, multiply, regrouped, reshape
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape


def _upsample(x: Node, shape: Shape) -> Node:
    return ops.Upsample(x.x if isinstance(x, ops.Upsample) else x, shape)


def from_take(node: Node) -> Node | None:
    """Finds an upsample in a take of positions such as 0, 0, 1, 1, 2, 2."""
    match node:
        case ops.Take(x, ops.Constant(positions), axis):
            repeats = np.arange(x.shape[axis]).repeat(len(positions) // x.shape[axis])
            return _upsample(x, node.shape) if np.array_equal(positions, repeats) else None
    return None


def from_broadcast(node: Node) -> Node | None:
    """Finds an upsample in a broadcast along a new axis, which a reshape then merges into the axis before it."""
    match node:
        case ops.Reshape(ops.Broadcast(x) as wide):
            shape = list(node.shape)
            for old, new in axis_groups(wide.shape, node.shape):
                if repeated := [axis for axis in old if x.shape[axis] == 1]:
                    if len(new) != 1 or repeated != old[-len(repeated) :]:
                        return None
                    shape[new[0]] = math.prod(x.shape[axis] for axis in old)
            return _upsample(reshape(x, shape), node.shape)
    return None


def after_elementwise(node: Node) -> Node | None:
    """Moves an elementwise op ahead of an upsample, where it has less to compute."""
    match list({x for x in node.inputs if x.scalar is None}):
        case [ops.Upsample(x) as wide] if isinstance(node, ops.Elementwise):
            return _upsample(node.on(*(x if y is wide else y for y in node.inputs)), node.shape)
    return None


def scale_after_reshape(node: Node) -> Node | None:
    """Scales an upsample after its reshape, which brings a group norm's gain to where its other factors are."""
    match node:
        case ops.Reshape(ops.Multiply(ops.Upsample() as wide, ops.Constant() as gain) as scaled):
            if wide.shape == scaled.shape and (shape := regrouped(gain.shape, wide.shape, node.shape)) is not None:
                return multiply(reshape(wide, node.shape), reshape(gain, shape))
    return None


RULES = (from_take, from_broadcast)
