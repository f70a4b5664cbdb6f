"""Puts the graph in a normal form, so that each pattern is written once."""

import math
from itertools import product
from operator import itemgetter

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import ELEMENTWISE, add, constant, elementwise, multiply, unbroadcast

_HIGHEST_RANK = 5  # Of a transpose that we make.
_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


def merge_movement(node: Node) -> Node | None:
    """The makers in `nodes` simplify as they go, but an input may have changed since."""
    match node.op:
        case "reshape":
            remade = nodes.reshape(node.inputs[0], node.shape)
        case "transpose":
            remade = nodes.transpose(node.inputs[0], node.attrs["order"])
        case "broadcast":
            remade = nodes.broadcast(node.inputs[0], node.shape)
        case "slice":
            remade = nodes.take_ranges(node.inputs[0], node.attrs["ranges"])
        case _:
            return None
    return None if (remade.op, remade.inputs) == (node.op, node.inputs) else remade


def merge_transposes(node: Node) -> Node | None:
    """Two with a reshape between them that splits or merges axes."""
    if node.op != "transpose" or (view := node.inputs[0]).op != "reshape" or view.users > 1:
        return None
    if (first := view.inputs[0]).op != "transpose" or first.users > 1:
        return None
    pieces = []  # The finest axes: where each is at the start, where at the end, and its length.
    for old, new in nodes.axis_groups(first.shape, view.shape):
        if min(len(old), len(new)) > 1:
            return None
        for before, after in product(old, new):
            length = min(first.shape[before], view.shape[after])
            pieces.append((first.attrs["order"][before], node.attrs["order"].index(after), length))
    if len(pieces) > _HIGHEST_RANK:
        return None
    start, end = (sorted(pieces, key=itemgetter(column)) for column in (0, 1))
    split = nodes.reshape(first.inputs[0], [length for *_, length in start])
    return nodes.reshape(nodes.transpose(split, map(start.index, end)), node.shape)


def slice_of_concat(node: Node) -> Node | None:
    if node.op != "slice" or (whole := node.inputs[0]).op != "concat":
        return None
    axis, ranges, start = whole.attrs["axis"], list(node.attrs["ranges"]), 0
    wanted = ranges[axis]
    for part in whole.inputs:
        if start <= wanted[0] and wanted[-1] < start + part.shape[axis]:
            ranges[axis] = range(wanted[0] - start, wanted[-1] - start + 1, wanted.step)
            return nodes.take_ranges(part, ranges)
        start += part.shape[axis]
    return None


def implicit_broadcast(node: Node) -> Node | None:
    if node.op in ELEMENTWISE and any(x.op == "broadcast" for x in node.inputs):
        return nodes.broadcast(elementwise(node.op, *map(unbroadcast, node.inputs), **node.attrs), node.shape)
    return None


def constant_on_the_right(node: Node) -> Node | None:
    """Leaves only sums and products with a constant."""
    if node.op not in ELEMENTWISE or len(node.inputs) != 2:
        return None
    x, y = node.inputs
    if y.op != "constant":
        return node.on(y, x) if node.op in _COMMUTATIVE and x.op == "constant" else None
    if node.op == "subtract":
        return add(x, constant(-y.value))
    if node.op == "divide":
        with np.errstate(all="ignore"):  # An infinity sends the op to the host later on.
            return multiply(x, constant(1 / y.value))
    return None


def identity(node: Node) -> Node | None:
    if node.op in _NEUTRAL and node.inputs[1].op == "constant" and (node.inputs[1].value == _NEUTRAL[node.op]).all():
        return nodes.broadcast(node.inputs[0], node.shape)
    if node.op == "add" and (change := node.inputs[1]).op == "subtract" and change.inputs[1] is node.inputs[0]:
        # The straight-through estimator around a quantisation.
        return nodes.broadcast(change.inputs[0], node.shape) if change.inputs[0].op == "fake_quantize" else None
    if node.op == "select" and (always := node.inputs[0].scalar) is not None:
        return nodes.broadcast(node.inputs[1 if always else 2], node.shape)
    return None


def mean(node: Node) -> Node | None:
    """A sum may overflow where its mean does not."""
    if (
        node.op != "multiply"
        or (total := node.inputs[0]).op != "reduce_sum"
        or (scale := node.inputs[1].scalar) is None
    ):
        return None
    scale *= total.inputs[0].size / total.size
    average = nodes.along("reduce_mean", total.inputs[0], total.attrs["axes"])
    return average if math.isclose(scale, 1, rel_tol=1e-6) else multiply(average, scale)


RULES = (merge_movement, merge_transposes, slice_of_concat, implicit_broadcast, constant_on_the_right, identity, mean)
