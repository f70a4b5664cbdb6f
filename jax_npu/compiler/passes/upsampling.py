"""Recognises nearest-neighbour upsampling, as `jax.image.resize` and `jnp.repeat` spell it."""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node


def _upsample(x: Node, shape: tuple[int, ...]) -> Node:
    """Repeats each element as often as it takes to fill `shape`."""
    return Node("upsample", (x.inputs[0] if x.op == "upsample" else x,), shape, dtype=x.dtype)


def from_take(node: Node) -> Node | None:
    if node.op != "take" or (positions := node.inputs[1].value) is None:
        return None
    length = node.inputs[0].shape[node.attrs["axis"]]
    repeats = np.arange(length).repeat(len(positions) // length)
    return _upsample(node.inputs[0], node.shape) if np.array_equal(positions, repeats) else None


def from_broadcast(node: Node) -> Node | None:
    """A broadcast along a new axis, which a reshape then merges into the axis before it."""
    if node.op != "reshape" or (wide := node.inputs[0]).op != "broadcast":
        return None
    x, shape = wide.inputs[0], list(node.shape)
    for old, new in nodes.axis_groups(wide.shape, node.shape):
        if repeated := [axis for axis in old if x.shape[axis] == 1]:
            if len(new) != 1 or repeated != old[-len(repeated) :]:
                return None
            shape[new[0]] = int(np.prod([x.shape[axis] for axis in old]))
    return _upsample(nodes.reshape(x, shape), node.shape)


def after_elementwise(node: Node) -> Node | None:
    """There are fewer elements before."""
    varying = {x for x in node.inputs if x.scalar is None}
    if node.op not in nodes.ELEMENTWISE or len(varying) != 1 or (wide := varying.pop()).op != "upsample":
        return None
    (x,) = wide.inputs
    return _upsample(node.on(*(x if y is wide else y for y in node.inputs), shape=x.shape), node.shape)


def scale_after_reshape(node: Node) -> Node | None:
    """Brings a group norm's gain out to where its other factors are."""
    if node.op != "reshape" or (scaled := node.inputs[0]).op != "multiply":
        return None
    wide, gain = scaled.inputs
    if wide.op != "upsample" or gain.op != "constant" or wide.shape != scaled.shape:
        return None
    shape = nodes.regrouped(gain.shape, wide.shape, node.shape)
    return None if shape is None else nodes.multiply(nodes.reshape(wide, node.shape), nodes.reshape(gain, shape))


RULES = (from_take, from_broadcast)
