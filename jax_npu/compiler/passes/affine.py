"""Gathers constant scales and shifts into one of each, right after the dot or convolution before them."""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import add, constant, multiply
from jax_npu.compiler.types import HALF_MAX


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
    if merged.size > max(first.size, second.size) or not (np.abs(merged) <= HALF_MAX).all():
        return None
    if inner.op == node.op:
        return node.on(
            x, constant(np.ones_like(merged) if np.allclose(merged, 1, 2e-7, 0) and node.op == "multiply" else merged)
        )
    return add(multiply(x, node.inputs[1]), constant(merged))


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


RULES = (merge, before_reshape)
