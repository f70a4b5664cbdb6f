"""Keeps NaN from getting lost.

Inputs and constants are finite, or the call never reaches the device. But a logarithm, say, can make a NaN, and ReLU,
max and most other ops of the device then lose it. So such a value gets a witness: its mean, as one more output. If that
is not finite, the call is handed back.
"""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, nodes_of, rewrite

_KEEPING = (*nodes.MOVEMENT, "add", "subtract", "multiply", "matmul", "convolution", "pad", "reduce_sum", "reduce_mean")


def assume_finite(outputs: list[Node]) -> list[Node]:
    """Answers `isnan` and `isfinite` in advance, and has what they test witnessed."""

    def answer(node: Node) -> Node | None:
        if node.op != "if_finite":
            return None
        return nodes.constant(np.broadcast_to(node.attrs["answer"], node.shape), node.dtype)

    tested = [node.inputs[0] for node in nodes_of(outputs) if node.op == "if_finite"]
    return rewrite(outputs + [_witness(x) for x in tested], answer) if tested else outputs


def add_witnesses(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    lowest: dict[Node, float] = {}
    for node in order:
        lowest[node] = _lower_bound(node, [lowest[x] for x in node.inputs])

    may_be_lost: set[Node] = set()
    witnessed = []
    for node in reversed(order):
        makes_nan = _may_make_nan(node, [lowest[x] for x in node.inputs])
        if makes_nan and node in may_be_lost:
            witnessed.append(node)
        # A quotient or a root of NaN is NaN, and is itself witnessed where that matters.
        keeps = node.op in _KEEPING or node.op in ("divide", "sqrt")
        if not keeps or (node in may_be_lost and not makes_nan):
            may_be_lost.update(node.inputs)
    return outputs + [_witness(x) for x in witnessed]


def _witness(x: Node) -> Node:
    flat = nodes.reshape(x, (1, x.size))
    return nodes.along("reduce_mean", flat, [1]) if x.size > 1 else flat


def _may_make_nan(node: Node, lowest: list[float]) -> bool:
    """An infinity counts, since the next op may make NaN of it."""
    match node.op:
        case "sqrt":
            return not lowest[0] >= 0
        case "log":
            return not lowest[0] > 0
        case "divide":
            return not lowest[1] > 0
    return node.op in ("exp", "power")


def _lower_bound(node: Node, lowest: list[float]) -> float:
    """Rough: all that matters is whether it is negative, zero or positive."""
    if node.op == "constant":
        return float(node.value.min()) if node.size <= 4096 else -1.0
    if node.op in ("abs", "exp", "relu", "sigmoid", "softmax", "softplus", "to_float"):
        return 0.0
    if node.op == "multiply" and node.inputs[0] is node.inputs[1]:
        return max(lowest[0], 0.0)
    if node.op == "maximum":
        return max(lowest)
    if not lowest or not min(lowest) >= 0:
        return -1.0
    if node.op == "add":
        return max(lowest)
    return min(lowest) if node.op in (*nodes.MOVEMENT, *nodes.REDUCTIONS, "divide", "multiply", "sqrt") else -1.0
