"""Integers and booleans in an exported model, with XLA's meaning.

Each integer is held as int32: a narrower one as its value, and a uint32 as its bits. Only the index arithmetic that
`positions.py` adds has int64, and its values fit int32.
"""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from jax_npu.compiler.hlo.groups import LAYOUTS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders, exact_ops, ops
from jax_npu.compiler.ir import exact_builders as exact
from jax_npu.compiler.ir.builders import elementwise
from jax_npu.compiler.ir.exact_builders import LARGEST_INTEGER, LEAST_INTEGER, of_integers
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, FLOATS, I32
from jax_npu.compiler.lowering.elementwise import COMPARISONS
from jax_npu.compiler.lowering.exact import lowers_exactly
from jax_npu.compiler.lowering.rules import RULES, Operands

_LARGEST_BELOW_INT32 = 2.0**31 - 128  # Among the values of f32.


def _bits(dtype: np.dtype) -> int:
    return min(32, ml_dtypes.iinfo(dtype).bits)


def _is_signed(dtype: np.dtype) -> bool:
    return ml_dtypes.iinfo(dtype).min < 0


def wrapped(x: Node, dtype: np.dtype) -> Node:
    """The low bits of x, as a value of the type. In int8, 127 + 1 is -128."""
    if not (spare := 32 - _bits(dtype)):
        return x
    if _is_signed(dtype):
        return exact.shift_right(exact.shift_left(x, spare), spare)
    return exact.bitwise_and(x, 2 ** _bits(dtype) - 1)


def ordered(x: Node, dtype: np.dtype) -> Node:
    """A value whose order is that of x. It flips the highest bit of a uint32, so applying it again gives x back."""
    return exact.bitwise_xor(x, LEAST_INTEGER) if dtype == np.uint32 else x


def _operands(op: Op, node: Operands) -> list[Node]:
    """A boolean counts as 0 or 1, and a scalar gets the result's rank."""
    nodes = (builders.with_rank(node(x), len(op.shape)) for x in op.inputs)
    return [exact.select(x, 1, 0) if x.dtype == BOOL else x for x in nodes]


@lowers_exactly(*LAYOUTS, "gather")
def _movement(op: Op, node: Operands) -> Node | None:
    """The rules for floats serve any type."""
    return RULES[op.name](op, node) if op.is_integer or op.dtype == BOOL else None


@lowers_exactly("constant", "iota")
def _constant(op: Op, node: Operands) -> Node | None:
    """The program's own constants are folded. These are in index arithmetic that a rule has added."""
    if op.name == "constant":
        return builders.constant(op.literal(), I32)
    counts = np.indices(op.shape, sparse=True)[op.attribute("iota_dimension").value]
    return builders.constant(np.broadcast_to(counts, op.shape), I32)


@lowers_exactly("select")
def _select(op: Op, node: Operands) -> Node:
    return elementwise(ops.Select, *(builders.with_rank(node(x), len(op.shape)) for x in op.inputs))


_MAY_WRAP: dict[str, Callable[..., Node]] = {
    "abs": exact.magnitude,
    "add": exact.add,
    "multiply": exact.multiply,
    "negate": exact.negated,
    "not": partial(exact.subtract, -1),
    "square": lambda x: exact.multiply(x, x),
    "subtract": exact.subtract,
}
_BITWISE: dict[str, Callable[..., Node]] = {
    "and": exact.bitwise_and,
    "or": partial(of_integers, exact_ops.BitwiseOr),
    "xor": exact.bitwise_xor,
}
_BY_ORDER: dict[str, Callable[..., Node]] = {
    "clamp": lambda low, x, high: exact.minimum(exact.maximum(x, low), high),
    "maximum": exact.maximum,
    "minimum": exact.minimum,
}


@lowers_exactly(*_MAY_WRAP, *_BITWISE, *_BY_ORDER)
def _arithmetic(op: Op, node: Operands) -> Node | None:
    if not op.is_integer and op.dtype != BOOL:
        return None
    operands = _operands(op, node)
    if op.name in _BY_ORDER:
        result = ordered(_BY_ORDER[op.name](*(ordered(x, op.dtype) for x in operands)), op.dtype)
    else:
        result = (_MAY_WRAP | _BITWISE)[op.name](*operands)
    if op.dtype == BOOL:
        return exact.greater(result, 0)
    return wrapped(result, op.dtype) if op.name in _MAY_WRAP else result


@lowers_exactly("sign")
def _sign(op: Op, node: Operands) -> Node | None:
    return _BY_ORDER["clamp"](-1, node(op.inputs[0]), 1) if op.is_integer else None


@lowers_exactly("divide", "remainder")
def _divide(op: Op, node: Operands) -> Node | None:
    if not op.is_integer or op.dtype == np.uint32:
        return None
    a, b = map(builders.unbroadcast, _operands(op, node))
    quotient = exact.quotient(a, b)
    result = quotient if op.name == "divide" else exact.subtract(a, exact.multiply(quotient, b))
    return builders.broadcast(wrapped(result, op.dtype), op.shape)


@lowers_exactly("shift_left", "shift_right_arithmetic", "shift_right_logical")
def _shift(op: Op, node: Operands) -> Node:
    """In XLA, a shift by the type's width or more, or by a negative amount, leaves no bit of x but its sign."""
    x, amount = map(builders.unbroadcast, _operands(op, node))
    spare = 32 - _bits(op.dtype)
    last = _bits(op.dtype) - 1
    fits = exact.equal(exact.bitwise_and(amount, last), amount)
    amount = exact.select(fits, amount, last)
    if op.name == "shift_left":
        result = exact.select(fits, exact.shift_left(x, amount), 0)
    else:
        result = exact.shift_right(exact.shift_left(x, spare), exact.add(amount, spare))
        if op.name == "shift_right_logical":  # This clears the copies of the sign.
            kept = exact.subtract(exact.shift_left(2, exact.subtract(last, amount)), 1)
            result = exact.bitwise_and(result, exact.select(fits, kept, 0))
    return builders.broadcast(wrapped(result, op.dtype), op.shape)


@lowers_exactly("compare")
def _compare(op: Op, node: Operands) -> Node | None:
    if not (x := op.inputs[0]).is_integer and x.dtype != BOOL:
        return None
    return elementwise(COMPARISONS[op.direction], *(ordered(y, x.dtype) for y in _operands(op, node)))


@lowers_exactly("convert")
def _convert(op: Op, node: Operands) -> Node | None:
    (source,) = op.inputs
    if source.dtype in FLOATS:
        return _from_floats(node(source), op)
    if not source.is_integer and source.dtype != BOOL:
        return None
    (x,) = _operands(op, node)
    if op.dtype in FLOATS:
        return _to_floats(x, source)
    if op.dtype == BOOL:
        return of_integers(ops.NotEqual, x, 0)
    if source.dtype == np.uint32 and op.dtype == np.int64:  # An index from 2**31 up is beyond any axis.
        return exact.select(exact.greater(0, x), LARGEST_INTEGER, x)
    if not op.is_integer:
        return None
    return x if np.can_cast(source.dtype, op.dtype) else wrapped(x, op.dtype)


def _to_floats(x: Node, source: Op) -> Node:
    if source.name == "argument" and source.dtype.itemsize == 1:  # The bytes of a frame need not pass through int32.
        return ops.Input(source.shape, source)
    if source.dtype != np.uint32:
        return exact_ops.FromInteger(x)
    low, high = exact.bitwise_and(x, 255), exact.bitwise_and(exact.shift_right(x, 8), 2**24 - 1)
    return builders.add(builders.multiply(exact_ops.FromInteger(high), 256), exact_ops.FromInteger(low))


def _from_floats(x: Node, op: Op) -> Node | None:
    """XLA makes 0 of NaN, and clips any other float to fit."""
    if op.dtype == BOOL:
        return elementwise(ops.NotEqual, x, 0)
    if not op.is_integer or op.dtype == np.uint32:
        return None
    limits = ml_dtypes.iinfo(op.dtype)
    whole: Node = exact_ops.ToInteger(ops.Clamp(x, float(limits.min), min(float(limits.max), _LARGEST_BELOW_INT32)))
    if op.dtype == I32:
        whole = exact.select(elementwise(ops.Less, _LARGEST_BELOW_INT32, x), LARGEST_INTEGER, whole)
    return exact.select(exact_ops.IsNan(x), 0, whole)
