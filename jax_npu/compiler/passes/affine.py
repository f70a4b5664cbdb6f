"""Gathers constant scales and shifts into one of each, right after the dot or convolution before them."""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import add, constant, multiply
from jax_npu.compiler.types import HALF_MAX, HALF_TINY

LAYERS = ("matmul", "convolution", "transposed_convolution")


def by_constant(node: Node, *ops: str) -> bool:
    return node.op in ops and node.inputs[1].op == "constant"


def merge(node: Node) -> Node | None:
    if not by_constant(node, "add", "multiply") or not by_constant(inner := node.inputs[0], "add", "multiply"):
        return None
    if inner.users > 1 or (inner.op, node.op) == ("multiply", "add"):
        return None
    x, first, second = inner.inputs[0], inner.inputs[1].value, node.inputs[1].value
    with np.errstate(all="ignore"):
        merged = first + second if node.op == "add" else first * second
    smallest = HALF_TINY if inner.op == "multiply" else 0
    if merged.size > max(first.size, second.size) or not smallest <= np.abs(merged).max() <= HALF_MAX:
        return None
    if inner.op == node.op:
        return node.on(
            x, constant(np.ones_like(merged) if np.allclose(merged, 1, 2e-7, 0) and node.op == "multiply" else merged)
        )
    # Scaling before shifting can cancel digits, which is worth it only if the scale then vanishes into weights.
    return add(multiply(x, node.inputs[1]), constant(merged)) if _ends_in_weights(x) else None


def _ends_in_weights(x: Node) -> bool:
    return by_constant(x, *LAYERS) or (by_constant(x, "multiply") and _ends_in_weights(x.inputs[0]))


def before_reshape(node: Node) -> Node | None:
    """As for the bias of a projection that is split into heads."""
    if not by_constant(node, "add", "multiply") or (view := node.inputs[0]).op != "reshape":
        return None
    x, value = view.inputs[0], node.inputs[1].value
    if view.users > 1 or view.shape != node.shape or x.op == "input":
        return None
    shape = nodes.regrouped(value.shape, view.shape, x.shape)
    return (
        None if shape is None else nodes.reshape(node.on(x, constant(value.reshape(shape)), shape=x.shape), node.shape)
    )


def before_transpose(node: Node) -> Node | None:
    """As for the scale of the queries, on its way to their weights."""
    if not by_constant(node, "multiply") or node.inputs[1].size > 1 or (view := node.inputs[0]).op != "transpose":
        return None
    return (
        view.on(multiply(view.inputs[0], node.inputs[1])) if view.users <= 1 and view.inputs[0].op != "input" else None
    )


RULES = (merge, before_reshape, before_transpose)
