"""Keeps NaN from getting lost.

Inputs and constants are finite, or the call never reaches the device. But a logarithm, say, can make a NaN, and ReLU,
max and most other ops of the device then lose it. So such a value gets a NaN check: its mean, as one more output. If
that is not finite, the call falls back to the host.
"""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, reshape
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node, Trait


def assume_finite(outputs: list[Node]) -> list[Node]:
    """Answers `isnan` and `isfinite` as if their operands were finite, and adds a NaN check of each operand."""

    def answer(x: Node) -> Node | None:
        return constant(np.broadcast_to(x.answer, x.shape), x.dtype) if isinstance(x, ops.IfFinite) else None

    tested = [node.x for node in nodes_of(outputs) if isinstance(node, ops.IfFinite)]
    return rewrite(outputs + [_nan_check(x) for x in tested], answer) if tested else outputs


def add_nan_checks(outputs: list[Node]) -> list[Node]:
    """Adds a NaN check of each op that may make a NaN which a later op would lose."""
    order = nodes_of(outputs)
    lowest: dict[Node, float] = {}
    for node in order:
        lowest[node] = _lower_bound(node, lowest)

    may_be_lost: set[Node] = set()
    checked = []
    for node in reversed(order):
        makes_nan = _may_make_nan(node, lowest)
        if makes_nan and node in may_be_lost:
            checked.append(_nan_check(node))
        # The check of an op that keeps NaN, such as a quotient, covers its operands too.
        if not node.has(Trait.KEEPS_NAN) or (node in may_be_lost and not makes_nan):
            may_be_lost.update(node.inputs)
    return outputs + checked


def _nan_check(x: Node) -> Node:
    flat = reshape(x, (1, x.size))
    return ops.ReduceMean(flat, (1,)) if x.size > 1 else flat


def _may_make_nan(node: Node, lowest: dict[Node, float]) -> bool:
    """Whether finite operands can give a NaN, or an infinity, which the next op may make NaN of."""
    match node:
        case ops.Sqrt(x):
            return not lowest[x] >= 0
        case ops.Log(x) | ops.Divide(_, x):
            return not lowest[x] > 0
    return node.has(Trait.MAKES_NAN)


def _lower_bound(node: Node, lowest: dict[Node, float]) -> float:
    """A number with the sign of the node's least value. It is negative if that sign is unknown."""
    is_nonnegative = all(lowest[x] >= 0 for x in node.inputs)
    match node:
        case ops.Constant(value) if node.size <= 4096:
            return float(value.min())
        case _ if node.has(Trait.NEVER_NEGATIVE):
            return 0.0
        case ops.Multiply(x, y) if x is y:
            return max(lowest[x], 0.0)
        case ops.Maximum(x, y):
            return max(lowest[x], lowest[y])
        case ops.Add(x, y) if is_nonnegative:
            return max(lowest[x], lowest[y])
        case ops.Movement() | ops.Reduction() | ops.Multiply() | ops.Divide() | ops.Sqrt() if is_nonnegative:
            return min(lowest[x] for x in node.inputs)
    return -1.0
