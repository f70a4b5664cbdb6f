"""The functions of floats that the plugin leaves to the host, for an exported model."""

import math
from collections.abc import Callable
from functools import partial

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply
from jax_npu.compiler.ir.hostless_ops import IsNan, Mod, NamedUnary, RoundAway
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
from jax_npu.compiler.lowering.rules import Operands

_select = partial(elementwise, ops.Select)
_less = partial(elementwise, ops.Less)


def _atan2(y: Node, x: Node) -> Node:
    """It takes -0.0 for 0.0. The ratio is at most 1, so that it fits half precision."""
    is_steep = _less(ops.Abs(x), ops.Abs(y))
    small, large = _select(is_steep, x, y), _select(is_steep, y, x)
    angle = NamedUnary(divide(small, _select(elementwise(ops.Equal, large, 0), 1, large)), "atan")
    quarter = _select(_less(y, 0), -math.pi / 2, math.pi / 2)
    return _select(is_steep, ops.Subtract(quarter, angle), add(angle, multiply(quarter, _select(_less(x, 0), 2, 0))))


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "atan2": _atan2,
    "cbrt": lambda x: multiply(elementwise(ops.Power, ops.Abs(x), 1 / 3), ops.Sign(x)),
    "logistic": ops.Sigmoid,
    "power": ops.Power,
    "remainder": lambda x, y: _select(_less(ops.Abs(x), ops.Abs(y)), x, Mod(x, y)),  # OpenVINO's x % inf is NaN.
    "round_nearest_afz": RoundAway,
}
_FUNCTIONS |= {
    name: partial(NamedUnary, kind=name)
    for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan")
}


@lowers_without_host(*_FUNCTIONS)
def _function(op: Op, node: Operands) -> Node | None:
    return _FUNCTIONS[op.name](*map(node, op.inputs)) if op.dtype in FLOATS else None


@lowers_without_host("compare")
def _total_order(op: Op, node: Operands) -> Node | None:
    """The comparison of `searchsorted`, in which NaN is the largest value. JAX has replaced -0.0 and -NaN before it."""
    if op.inputs[0].dtype not in FLOATS or "TOTALORDER" not in str(op.attribute("compare_type")):
        return None

    def is_before(x: Node, y: Node) -> Node:
        return ops.LogicalOr(_less(x, y), ops.LogicalAnd(IsNan(y), ops.LogicalNot(IsNan(x))))

    x, y = map(node, op.inputs)
    below, above = is_before(x, y), is_before(y, x)
    strict = {"LT": below, "GE": below, "GT": above, "LE": above}.get(op.direction, ops.LogicalOr(below, above))
    return strict if op.direction in ("GT", "LT", "NE") else ops.LogicalNot(strict)
