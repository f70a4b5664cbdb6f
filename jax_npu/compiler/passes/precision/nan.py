"""Keeps NaN from getting lost.

Inputs and constants are finite, or the call never reaches the device. But a logarithm, say, can make a NaN, and ReLU,
max and most other ops of the device then lose it. So such a value gets a NaN check: its mean, as one more output. If
that is not finite, the call falls back to the host.

The NPU clamps an infinity to ±65504, which a mean would hide among the other values. So a value that may be infinite
has its extreme as a check, and the call also falls back if a check reaches the limit.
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

    tests = (node for node in nodes_of(outputs) if isinstance(node, ops.IfFinite))
    # `isnan`, whose answer is False, gives the same answer for an infinity.
    checks = [check for test in tests for check in _checks_of(test.x, nan=True, infinity=test.answer)]
    return rewrite(outputs + checks, answer) if checks else outputs


def add_nan_checks(outputs: list[Node]) -> list[Node]:
    """Adds a NaN check of each op that may make a NaN which a later op would lose."""
    order = nodes_of(outputs)
    signs: dict[Node, int] = {}
    for node in order:
        signs[node] = node.least_sign(*(signs[x] for x in node.inputs))

    may_be_lost: set[Node] = set()
    checked = []
    for node in reversed(order):
        makes_nan = _may_make_nan(node, signs)
        if makes_nan and node in may_be_lost:
            checked += _checks_of(node, nan=not isinstance(node, ops.Exp), infinity=not isinstance(node, ops.Sqrt))
        # The check of an op that keeps NaN, such as a quotient, covers its operands too.
        if not node.has(Trait.KEEPS_NAN) or (node in may_be_lost and not makes_nan):
            may_be_lost.update(node.inputs)
    return outputs + checked


def _checks_of(x: Node, nan: bool, infinity: bool) -> list[Node]:
    """The scalars that show a NaN in x, an infinity, or both."""
    flat = reshape(x, (1, x.size))
    if x.size == 1:
        return [flat]
    checks: list[Node] = [ops.ReduceMean(flat, (1,))] if nan else []
    if infinity and isinstance(x, ops.Log):
        checks.append(ops.ReduceMin(flat, (1,)))
    elif infinity:
        checks.append(ops.ReduceMax(flat if x.has(Trait.NEVER_NEGATIVE) else ops.Abs(flat), (1,)))
    return checks


def _may_make_nan(node: Node, signs: dict[Node, int]) -> bool:
    """Whether finite operands can give a NaN, or an infinity, which the next op may make NaN of."""
    match node:
        case ops.Sqrt(x):
            return signs[x] < 0
        case ops.Log(x) | ops.Divide(_, x):
            return signs[x] <= 0
    return node.has(Trait.MAKES_NAN)
