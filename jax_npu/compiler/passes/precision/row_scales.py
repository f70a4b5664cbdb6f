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
    match node:
        case ops.Round(x) if product := _in_two_steps(x, needs_epsilon=True):
            return ops.Round(product)
        case ops.Clamp(x, converts=True) if levels := _before_conversion(x):
            return node.on(levels)
        case ops.Select():
            return _with_safe_divisor(node)
    return None


def _with_safe_divisor(select: ops.Select) -> Node | None:
    """Keeps `where(largest > 0, 127 / largest, 1)` from dividing by zero, which would send the call to the host."""
    test, *choices = select.inputs
    for side, choice in enumerate(choices):
        if isinstance(choice, ops.Divide) and choice.y.shape == select.shape and _largest(choice.y, False):
            divisors = [choice.y if each == side else number(1, choice.y) for each in (0, 1)]
            choices[side] = ops.Divide(choice.x, ops.Select(test, *divisors))
            return ops.Select(test, *choices)
    return None


def _before_conversion(node: Node) -> Node | None:
    """Rewrites the product under a rounding and any clips that leave 0 as it is.

    With no epsilon, a row of zeros gives 0 / 0. A conversion to int8 makes that 0, so an epsilon changes nothing.
    """
    match node:
        case ops.Maximum(x, ops.Constant(bound)) | ops.Minimum(x, ops.Constant(bound)):
            keeps_zero = (bound <= 0 if isinstance(node, ops.Maximum) else bound >= 0).all()
            return node.on(inner, node.y) if keeps_zero and (inner := _before_conversion(x)) else None
        case ops.Round(x):
            return ops.Round(inner) if (inner := _before_conversion(x)) else None
    return _in_two_steps(node, needs_epsilon=False)


def _in_two_steps(product: Node, needs_epsilon: bool) -> Node | None:
    for divisor, power in factors(product):
        if power > 0 or not (found := _largest(divisor, needs_epsilon)):
            continue
        row, scale, guarded = found
        rest = without(factors(product, whole=[row]), (row, 1), (divisor, -1))
        if rest is not None and all(x.scalar for x, _ in rest):
            levels = math.prod((x.scalar or 1) ** power for x, power in rest) / scale
            root = divide(math.sqrt(abs(levels)), ops.Sqrt(guarded))
            return multiply(multiply(row, root), root) if 0 < levels <= _MOST_LEVELS else None
    return None


def _largest(node: Node, needs_epsilon: bool) -> tuple[Node, float, Node] | None:
    """Reads the node as a factor times a row's largest magnitude, which an epsilon may keep above zero.

    Returns the row, the factor, and `node / factor` raised to at least f16's smallest value.
    """
    epsilon, core = 0.0, node
    if isinstance(node, ops.Add | ops.Maximum) and (node.y.scalar or 0) > 0:
        epsilon, core = node.y.scalar or 0, node.x
    scale, largest = scaled(core)
    match largest:
        case ops.ReduceMax(ops.Abs(row)) | ops.ReduceMax(ops.Maximum(_, ops.Constant(scalar=0.0)) as row):
            if scale > 0 and (epsilon or not needs_epsilon):
                shifted = add(largest, epsilon / scale) if isinstance(node, ops.Add) else largest
                floor = number(max(epsilon / scale, HALF_LEAST), largest)
                return row, scale, ops.Maximum(shifted, floor, may_round=True)
    return None
