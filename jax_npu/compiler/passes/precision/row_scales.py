"""Keeps in range a row that is scaled by its own largest magnitude, and then rounded to int8.

A scale such as 127 / (largest + 1e-7) overflows f16 for a small row.
"""

import math

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, multiply, number
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_LEAST
from jax_npu.compiler.passes.normalise.algebra import factors, scaled, without


def divide_first(node: Node) -> Node | None:
    """Divides the row by its largest magnitude, which gives at most 1, and only then multiplies it."""
    if not isinstance(node, ops.Round):
        return None
    for guarded, _ in factors(node.x):
        match guarded:
            case ops.Add(_, ops.Constant(scalar=float(epsilon))) | ops.Maximum(
                _, ops.Constant(scalar=float(epsilon)), False
            ):
                scale, largest = scaled(guarded.x)
            case _:
                continue
        match largest:
            case ops.ReduceMax(ops.Abs(row)) if scale > 0 and epsilon > 0:
                rest = without(factors(node.x, whole=[row]), (row, 1), (guarded, -1))
                if rest is not None and all(x.scalar for x, _ in rest):
                    levels = math.prod((x.scalar or 1) ** power for x, power in rest) / scale
                    divisor = add(largest, epsilon / scale) if isinstance(guarded, ops.Add) else largest
                    floor = number(max(epsilon / scale, HALF_LEAST), largest)
                    return ops.Round(multiply(divide(row, ops.Maximum(divisor, floor, may_round=True)), levels))
    return None
