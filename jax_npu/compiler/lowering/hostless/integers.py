"""Integers and booleans in an exported model, with XLA's meaning.

Each integer is held as int32: a narrower one as its value, and a uint32 as its bits. Only the index arithmetic that
`positions.py` adds has int64, and its values fit int32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders, hostless_ops, ops
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.builders import elementwise
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.integer_builders import LARGEST_INTEGER, LEAST_INTEGER, of_integers
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, FLOATS, I32, without_repeats
from jax_npu.compiler.lowering.elementwise import COMPARISONS
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
from jax_npu.compiler.lowering.rules import Operands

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
        return integer.shift_right(integer.shift_left(x, spare), spare)
    return integer.bitwise_and(x, 2 ** _bits(dtype) - 1)


def ordered(x: Node, dtype: np.dtype) -> Node:
    """A value whose order is that of x. It flips the highest bit of a uint32, so applying it again gives x back."""
    return integer.bitwise_xor(x, LEAST_INTEGER) if dtype == np.uint32 else x


def _operands(op: Op, node: Operands) -> list[Node]:
    """The operands as integers, without their repeats, at the result's rank."""
    return [integer.as_integers(builders.with_rank(builders.unbroadcast(node(x)), len(op.shape))) for x in op.inputs]


@lowers_without_host("constant", "iota")
def _constant(op: Op, node: Operands) -> Node | None:
    """The program's own constants are folded. These are in index arithmetic that a rule has added."""
    if op.name == "constant":
        return builders.constant(op.literal(), I32)
    counts = np.indices(op.shape, sparse=True)[op.attribute("iota_dimension").value]
    return builders.constant(np.broadcast_to(counts, op.shape), I32)


def _is_same_boolean(op: Op, node: Operands) -> bool:
    """Whether the op is `x != False` or `x.astype(bool)` of a boolean, which `jnp.logical_and` writes."""
    is_with_false = op.direction == "NE" and op.inputs[1] in node.known and not node.known[op.inputs[1]].any()
    return (is_with_false or op.name == "convert") and op.dtype == op.inputs[0].dtype == BOOL


@lowers_without_host("compare", "convert")
def _same_boolean(op: Op, node: Operands) -> Node | None:
    return node(op.inputs[0]) if _is_same_boolean(op, node) else None


@lowers_without_host("select")
def _select(op: Op, node: Operands) -> Node:
    if op.is_integer and (result := _floor_division(op, node)):
        return result
    return elementwise(ops.Select, *(builders.with_rank(node(x), len(op.shape)) for x in op.inputs))


def _floor_division(select: Op, node: Operands) -> Node | None:
    """Lowers `a // b` or `a % b` for a positive constant b. JAX writes each as a division towards 0, and a select."""
    division = select.inputs[2]
    if division.name not in ("divide", "remainder") or not _is_signed(select.dtype):
        return None

    def spelled(op: Op, depth: int) -> Any:
        if op in node.known:
            return value.item() if (value := without_repeats(node.known[op])).size == 1 else None
        if op is division.inputs[0] or not depth:
            return op
        if _is_same_boolean(op, node):
            return spelled(op.inputs[0], depth)
        return op.direction or op.name, *(spelled(x, depth - 1) for x in op.inputs)

    a, b = (spelled(x, 0) for x in division.inputs)
    if not isinstance(b, int) or b <= 0:
        return None
    whole, rest = ("divide", a, b), ("remainder", a, b)
    floor = ("select", ("and", ("NE", ("sign", a), 1), ("NE", rest, 0)), ("subtract", whole, 1), whole)
    modulo = ("select", ("and", ("LT", rest, 0), ("NE", rest, 0)), ("add", rest, b), rest)
    if spelled(select, 5) not in (floor, modulo):
        return None
    x, divisor = _operands(division, node)
    result = integer.floor_quotient(x, divisor)
    if division.name == "remainder":
        result = integer.subtract(x, integer.multiply(result, b)) if b & (b - 1) else integer.bitwise_and(x, b - 1)
    return builders.broadcast(result, select.shape)


_MAY_WRAP: dict[str, Callable[..., Node]] = {
    "abs": integer.magnitude,
    "add": integer.add,
    "multiply": integer.multiply,
    "negate": integer.negated,
    "not": partial(integer.subtract, -1),
    "square": lambda x: integer.multiply(x, x),
    "subtract": integer.subtract,
}
_BITWISE: dict[str, Callable[..., Node]] = {
    "and": integer.bitwise_and,
    "or": partial(of_integers, hostless_ops.BitwiseOr),
    "xor": integer.bitwise_xor,
}


def _clamp(low: Node, x: Node, high: Node) -> Node:
    if low.scalar is None or high.scalar is None:
        return integer.minimum(integer.maximum(x, low), high)
    return integer.clamp(x, int(low.scalar), int(high.scalar))


_BY_ORDER: dict[str, Callable[..., Node]] = {"clamp": _clamp, "maximum": integer.maximum, "minimum": integer.minimum}


def arithmetic(name: str, dtype: np.dtype, *operands: Node) -> Node:
    """The StableHLO op of this name, on integers or booleans of this type."""
    operands = tuple(map(integer.as_integers, operands))
    if name in _BY_ORDER:
        result = ordered(_BY_ORDER[name](*(ordered(x, dtype) for x in operands)), dtype)
    else:
        result = (_MAY_WRAP | _BITWISE)[name](*operands)
    if dtype == BOOL:
        return integer.greater(result, 0)
    return wrapped(result, dtype) if name in _MAY_WRAP else result


@lowers_without_host(*_MAY_WRAP, *_BITWISE, *_BY_ORDER)
def _arithmetic(op: Op, node: Operands) -> Node | None:
    if not op.is_integer and op.dtype != BOOL:
        return None
    return builders.broadcast(arithmetic(op.name, op.dtype, *_operands(op, node)), op.shape)


@lowers_without_host("sign")
def _sign(op: Op, node: Operands) -> Node | None:
    return integer.clamp(node(op.inputs[0]), -1, 1) if op.is_integer else None


@lowers_without_host("divide", "remainder")
def _divide(op: Op, node: Operands) -> Node | None:
    """In XLA, a / 0 has all its bits set, and a % 0 is a."""
    if not op.is_integer:
        return None
    a, b = _operands(op, node)
    quotient = (integer.unsigned_quotient if op.dtype == np.uint32 else integer.quotient)(a, b)
    if op.name == "remainder":
        return builders.broadcast(integer.subtract(a, integer.multiply(quotient, b)), op.shape)
    return builders.broadcast(wrapped(integer.select(integer.equal(b, 0), -1, quotient), op.dtype), op.shape)


@lowers_without_host("shift_left", "shift_right_arithmetic", "shift_right_logical")
def _shift(op: Op, node: Operands) -> Node:
    """In XLA, a shift by the type's width or more, or by a negative amount, leaves no bit of x but its sign."""
    x, amount = _operands(op, node)
    spare = 32 - _bits(op.dtype)
    last = _bits(op.dtype) - 1
    fits = integer.equal(integer.bitwise_and(amount, last), amount)
    amount = integer.select(fits, amount, last)
    if op.name == "shift_left":
        result = integer.select(fits, integer.shift_left(x, amount), 0)
    else:
        result = integer.shift_right(integer.shift_left(x, spare), integer.add(amount, spare))
        if op.name == "shift_right_logical":  # This clears the copies of the sign.
            kept = integer.subtract(integer.shift_left(2, integer.subtract(last, amount)), 1)
            result = integer.bitwise_and(result, integer.select(fits, kept, 0))
    return builders.broadcast(wrapped(result, op.dtype), op.shape)


@lowers_without_host("compare")
def _compare(op: Op, node: Operands) -> Node | None:
    if not (x := op.inputs[0]).is_integer and x.dtype != BOOL:
        return None
    operands = (ordered(y, x.dtype) for y in _operands(op, node))
    return builders.broadcast(elementwise(COMPARISONS[op.direction], *operands), op.shape)


@lowers_without_host("bitcast_convert")
def _bitcast(op: Op, node: Operands) -> Node | None:
    (source,) = op.inputs
    if source.dtype in FLOATS or op.dtype in FLOATS:
        raise Unsupported("it uses the bits of a float, as `jax.random` does, and the NPU has only float16")
    return wrapped(node(source), op.dtype) if op.is_integer and source.is_integer and op.shape == source.shape else None


@lowers_without_host("convert")
def _convert(op: Op, node: Operands) -> Node | None:
    (source,) = op.inputs
    if source.dtype in FLOATS:
        return _from_floats(node(source), op)
    if not source.is_integer and source.dtype != BOOL:
        return None
    x = integer.as_integers(node(source))
    if op.dtype in FLOATS:
        return _to_floats(x, source)
    if op.dtype == BOOL:
        return of_integers(ops.NotEqual, x, 0)
    if source.dtype == np.uint32 and op.dtype == np.int64:  # An index from 2**31 up is beyond any axis.
        return integer.select(integer.greater(0, x), LARGEST_INTEGER, x)
    if not op.is_integer:
        return None
    return x if np.can_cast(source.dtype, op.dtype) else wrapped(x, op.dtype)


def _to_floats(x: Node, source: Op) -> Node:
    if source.name == "argument" and source.dtype.itemsize == 1:  # The bytes of a frame need not pass through int32.
        return ops.Input(source.shape, source)
    if source.dtype != np.uint32:
        return hostless_ops.FromInteger(x)
    low, high = integer.bitwise_and(x, 255), integer.bitwise_and(integer.shift_right(x, 8), 2**24 - 1)
    return builders.add(builders.multiply(hostless_ops.FromInteger(high), 256), hostless_ops.FromInteger(low))


def _from_floats(x: Node, op: Op) -> Node | None:
    """XLA makes 0 of NaN, and clips any other float to fit."""
    if op.dtype == BOOL:
        return elementwise(ops.NotEqual, x, 0)
    if not op.is_integer or op.dtype == np.uint32:
        return None
    limits = ml_dtypes.iinfo(op.dtype)
    inside = ops.Clamp(x, float(limits.min), min(float(limits.max), _LARGEST_BELOW_INT32))
    y = elementwise(ops.Select, hostless_ops.IsNan(x), 0, inside)
    # Intel's compiler merges two conversions in a row, so the conversion itself must have no fraction to drop.
    cut = ops.Select(elementwise(ops.Less, y, 0), ops.Ceiling(y), ops.Floor(y)) if limits.min else ops.Floor(y)
    whole = hostless_ops.ToInteger(cut)
    if op.dtype != I32:
        return whole
    is_beyond = integer.as_integers(elementwise(ops.Less, _LARGEST_BELOW_INT32, x))
    return integer.add(whole, integer.multiply(is_beyond, LARGEST_INTEGER - int(_LARGEST_BELOW_INT32)))
