"""Computes in int32 the floats that are made of integers, wherever half precision would lose what matters of them.

From 2048 up, f16 skips whole numbers. So `float(position) - float(key)` would be right for an example at position 0,
and wrong at 3000.
"""

from collections.abc import Callable

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.builders import elementwise
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.hostless_ops import CumSum, FromInteger, IsNan, ToInteger
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_WHOLE, I32

_MOST_STEPS = 8
_ON_INTEGERS: dict[type[Node], Callable[..., Node]] = {
    ops.Abs: integer.magnitude,
    ops.Add: integer.saturating_sum,
    ops.Maximum: integer.maximum,
    ops.Minimum: integer.minimum,
    ops.Subtract: lambda a, b: integer.saturating_sum(a, integer.negated(b)),
}
_KEEPS_WHOLE = ops.Movement | ops.Select | ops.Take | CumSum
_ROUNDS_A_FRACTION = "it rounds a scaled integer, which half precision would get wrong (`//` on integers is exact)"


def integer_of(x: Node, steps: int = _MOST_STEPS) -> Node | None:
    """The same value in int32, if the float x is whole by construction."""
    match x:
        case FromInteger(integers):
            return integers
        case ops.ToFloat(flags):
            return integer.as_integers(flags)
        case ops.Constant(value):
            is_whole = (abs(value) < 2**31).all() and np.array_equal(value, value.round())
            return builders.constant(value, I32) if is_whole else None
        case ops.Relu(y):
            return integer_of(elementwise(ops.Maximum, y, 0), steps)
        case ops.Clamp(y, low, high) if not x.converts:
            return integer_of(elementwise(ops.Minimum, elementwise(ops.Maximum, y, low), high), steps)
        case ops.Multiply(y, ops.Constant(scalar=-1)):
            return integer_of(builders.subtract(0, y), steps)
        case ops.Multiply(y, ops.ToFloat(flags)) | ops.Multiply(ops.ToFloat(flags), y):
            return integer_of(elementwise(ops.Select, flags, y, 0), steps)
        case _ if not steps or not (type(x) in _ON_INTEGERS or isinstance(x, _KEEPS_WHOLE)):
            return None
    operands = []
    for y in x.inputs:
        if not (operand := integer_of(y, steps - 1) if y.dtype == F32 else y):
            return None
        operands.append(operand)
    return _ON_INTEGERS.get(type(x), x.on)(*operands)


def in_integers(node: Node) -> Node | None:
    """Rewrites a comparison, a difference, or a conversion back to integers."""
    match node:
        case ops.Comparison(x, y) if _may_be_large(x) and _may_be_large(y):
            if (a := integer_of(x)) and (b := integer_of(y)):
                return node.on(a, b)
        case ops.Subtract(x, y) | ops.Add(x, ops.Constant() as y) if _may_be_large(x) and _may_be_large(y):
            if (a := integer_of(x)) and (b := integer_of(y)):
                return _difference(a, b if isinstance(node, ops.Subtract) else integer.negated(b))
        case ToInteger(ops.Floor(y) | ops.Select(_, _, ops.Floor(y))):
            match y:  # A conversion makes 0 of NaN, and clips the rest.
                case ops.Select(IsNan(), _, ops.Clamp(x, low, high)) if a := integer_of(x):
                    return integer.clamp(a, int(low), int(high))
        case ops.Floor(x) | ops.Ceiling(x) if _is_scaled_integer(x):
            raise Unsupported(_ROUNDS_A_FRACTION, {node.origin: _ROUNDS_A_FRACTION})
    return None


def _difference(a: Node, b: Node) -> Node:
    """`a - b` as a float. Where it would overflow int32, half of it does not."""
    whole, half = integer.subtract(a, b), integer.subtract(integer.shift_right(a, 1), integer.shift_right(b, 1))
    fits = integer.greater(2**29, integer.magnitude(half))
    return builders.multiply(FromInteger(integer.select(fits, whole, half)), elementwise(ops.Select, fits, 1, 2))


def _may_be_large(x: Node) -> bool:
    if isinstance(x := builders.unviewed(x, ops.ToShape), ops.Constant):
        return x.dtype == F32 and abs(x.value).max() >= HALF_WHOLE
    return x.dtype == F32 and not isinstance(x, ops.ToFloat)


def _is_scaled_integer(x: Node) -> bool:
    """Whether it is like `float(index) / 7 + 0.5`."""
    match x:
        case ops.Add(y, ops.Constant(size=1)) | ops.Multiply(y, ops.Constant(size=1)) | ops.ToShape(y):
            return _is_scaled_integer(y) or (isinstance(y, FromInteger) and not integer_of(x))
        case ops.Clamp(y) | ops.Select(IsNan(), _, y):
            return _is_scaled_integer(y)
    return False
