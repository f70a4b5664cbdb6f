"""Keeps in range a row that is scaled by its own largest magnitude, and then rounded to int8.

A scale such as 127 / (largest + 1e-7) overflows f16 for a small row. Its square root does not, so the row is multiplied
by that twice. Dividing the row would do too, but Intel estimates that to be ten times slower on 3720.
"""

import math

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, multiply, number
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_LEAST
from jax_npu.compiler.passes.normalise.algebra import factors, scaled, without

_MOST_LEVELS = 255


def scale_in_two_steps(node: Node) -> Node | None:
    if not isinstance(node, ops.Round):
        return None
    for divisor, _ in factors(node.x):
        if not (found := _guarded_largest(divisor)):
            continue
        row, scale, guarded = found
        rest = without(factors(node.x, whole=[row]), (row, 1), (divisor, -1))
        if rest is not None and all(x.scalar for x, _ in rest):
            levels = math.prod((x.scalar or 1) ** power for x, power in rest) / scale
            root = divide(math.sqrt(abs(levels)), ops.Sqrt(guarded))
            return ops.Round(multiply(multiply(row, root), root)) if 0 < levels <= _MOST_LEVELS else None
    return None


def _guarded_largest(node: Node) -> tuple[Node, float, Node] | None:
    """Reads the node as a factor times a row's largest magnitude, kept above zero by an epsilon.

    Returns the row, the factor, and `node / factor` raised to at least f16's smallest value.
    """
    if not isinstance(node, ops.Add | ops.Maximum) or (epsilon := node.y.scalar) is None:
        return None
    match scaled(node.x):
        case scale, ops.ReduceMax(ops.Abs(row)) as largest if scale > 0 and epsilon > 0:
            shifted = add(largest, epsilon / scale) if isinstance(node, ops.Add) else largest
            return row, scale, ops.Maximum(shifted, number(max(epsilon / scale, HALF_LEAST), largest), may_round=True)
    return None
