"""Builds the integer arithmetic of an exported model, in forms that are exact on the CPU device and on the NPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jax_npu.compiler.ir import builders, hostless_ops, ops
from jax_npu.compiler.ir.builders import array_of, constant, elementwise
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, I32

LEAST_INTEGER, LARGEST_INTEGER = -(2**31), 2**31 - 1
_EXACT_IN_F32 = 2**24


def of_integers(op: Callable[..., ops.Elementwise], *operands: Node | int) -> Node:
    """Like `builders.elementwise`, but a plain number becomes an int32."""
    rank = max(x.rank for x in operands if isinstance(x, Node))
    return elementwise(op, *(x if isinstance(x, Node) else constant(np.full((1,) * rank, x), I32) for x in operands))


add = partial(of_integers, hostless_ops.IntegerAdd)
subtract = partial(of_integers, hostless_ops.IntegerSubtract)
bitwise_and = partial(of_integers, hostless_ops.BitwiseAnd)
bitwise_xor = partial(of_integers, hostless_ops.BitwiseXor)
shift_left = partial(of_integers, hostless_ops.BitwiseLeftShift)
shift_right = partial(of_integers, hostless_ops.BitwiseRightShift)
select = partial(of_integers, ops.Select)
equal = partial(of_integers, ops.Equal)
greater = partial(of_integers, ops.Greater)


def as_integers(x: Node) -> Node:
    """A boolean counts as 0 or 1."""
    return elementwise(hostless_ops.ToInteger, x) if x.dtype == BOOL else x


def multiply(a: Node, b: Node | int) -> Node:
    """Intel's compiler refuses `c - a * n` for a number n that f32 lacks. So such a factor is split in two."""
    product = of_integers(hostless_ops.IntegerMultiply, a, b)
    for x, factor in zip(product.inputs, product.inputs[::-1], strict=True):
        if (known := array_of(factor)) is not None and known.min() == (n := int(known.max())) != float(np.float32(n)):
            return builders.broadcast(add(multiply(x, n & ~0xFFFF), multiply(x, n & 0xFFFF)), product.shape)
    return product


def maximum(a: Node, b: Node | int) -> Node:
    """It is a select, since Intel's compiler turns a Maximum with a constant into a clamp that ends at 65504."""
    return select(greater(a, b), a, b)


def minimum(a: Node, b: Node | int) -> Node:
    return select(greater(a, b), b, a)


def clamp(x: Node, low: int, high: int) -> Node:
    if max(abs(low), abs(high)) > _EXACT_IN_F32 or low >= high or array_of(x) is not None:
        return minimum(maximum(x, low), high)
    return hostless_ops.IntegerClamp(x, low, high)


def negated(x: Node) -> Node:
    return subtract(0, x)


def _with_sign(x: Node, sign: Node) -> Node:
    """x where `sign` is 0, and -x where it is -1."""
    return subtract(bitwise_xor(x, sign), sign)


def saturating_sum(a: Node, b: Node) -> Node:
    """`a + b`, or the end of int32 that it is beyond. A sum has wrapped if its sign is that of neither term."""
    total = add(a, b)
    has_wrapped = greater(0, bitwise_and(bitwise_xor(a, total), bitwise_xor(b, total)))
    return select(has_wrapped, bitwise_xor(shift_right(a, 31), LARGEST_INTEGER), total)


def magnitude(x: Node) -> Node:
    return _with_sign(x, shift_right(x, 31))


def _natural_quotient(a: Node, b: Node) -> Node:
    """a // b, for a >= 0 and b > 0. It is a long division, of the upper 23 bits and then of the rest."""
    upper = shift_left(of_integers(hostless_ops.IntegerDivide, shift_right(a, 8), b), 8)
    guess = add(upper, of_integers(hostless_ops.IntegerDivide, subtract(a, multiply(upper, b)), b))
    if (known := array_of(b)) is not None and known.max() <= 2**15:  # The rest has at most 23 bits too.
        return guess
    rest = subtract(a, multiply(guess, b))  # It shows whether the guess is off by one.
    return add(guess, select(greater(b, rest), shift_right(rest, 31), 1))


def floor_quotient(a: Node, b: Node) -> Node:
    """a // b as Python has it, for b > 0. For a negative a, that is ~(~a // b)."""
    if (known := array_of(b)) is not None and not (known & (known - 1)).any():
        return shift_right(a, constant(np.log2(known).round(), I32))
    sign = shift_right(a, 31)
    return bitwise_xor(_natural_quotient(bitwise_xor(a, sign), b), sign)


def unsigned_quotient(a: Node, b: Node) -> Node:
    """a // b for the bits of two uint32, if b is not 0. Twice the quotient of a // 2 is too small by at most one."""
    half, fits = bitwise_and(shift_right(a, 1), LARGEST_INTEGER), greater(b, 0)
    guess = multiply(_natural_quotient(half, select(fits, b, 1)), select(fits, 2, 0))
    rest = subtract(a, multiply(guess, b))
    return add(guess, select(greater(bitwise_xor(b, LEAST_INTEGER), bitwise_xor(rest, LEAST_INTEGER)), 0, 1))


def quotient(a: Node, b: Node) -> Node:
    """a / b, rounded towards zero, if b is not 0."""
    if (known := array_of(b)) is not None and known.min() > 0:
        return floor_quotient(add(a, bitwise_and(shift_right(a, 31), subtract(b, 1))), b)
    return _with_sign(unsigned_quotient(magnitude(a), magnitude(b)), shift_right(bitwise_xor(a, b), 31))
