"""Builds the nodes of `exact_ops`, and from them what OpenVINO lacks: exact quotients, and stable orders."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jax_npu.compiler.ir import builders, exact_ops, ops
from jax_npu.compiler.ir.builders import array_of, constant, elementwise, narrow, reshape
from jax_npu.compiler.ir.exact_ops import Largest, Pick
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, I32

LEAST_INTEGER, LARGEST_INTEGER = -(2**31), 2**31 - 1
_EXACT_IN_F32 = 2**24


def of_integers(op: Callable[..., ops.Elementwise], *operands: Node | int) -> Node:
    """Like `builders.elementwise`, but a plain number becomes an int32."""
    rank = max(x.rank for x in operands if isinstance(x, Node))
    return elementwise(op, *(x if isinstance(x, Node) else constant(np.full((1,) * rank, x), I32) for x in operands))


add = partial(of_integers, exact_ops.IntegerAdd)
subtract = partial(of_integers, exact_ops.IntegerSubtract)
bitwise_and = partial(of_integers, exact_ops.BitwiseAnd)
bitwise_xor = partial(of_integers, exact_ops.BitwiseXor)
shift_left = partial(of_integers, exact_ops.BitwiseLeftShift)
shift_right = partial(of_integers, exact_ops.BitwiseRightShift)
select = partial(of_integers, ops.Select)
equal = partial(of_integers, ops.Equal)
greater = partial(of_integers, ops.Greater)


def as_integers(x: Node) -> Node:
    """A boolean counts as 0 or 1."""
    return elementwise(exact_ops.ToInteger, x) if x.dtype == BOOL else x


def multiply(a: Node, b: Node | int) -> Node:
    """Intel's compiler refuses `c - a * n` for a number n that f32 lacks. So such a factor is split in two."""
    product = of_integers(exact_ops.IntegerMultiply, a, b)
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
    return exact_ops.IntegerClamp(x, low, high)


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
    upper = shift_left(of_integers(exact_ops.IntegerDivide, shift_right(a, 8), b), 8)
    guess = add(upper, of_integers(exact_ops.IntegerDivide, subtract(a, multiply(upper, b)), b))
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


def along(axes: Sequence[int], work: Callable[..., Node], *operands: Node) -> Node:
    """Applies `work` to matrices that have a row for each run along these axes. The first of them gets its columns."""
    x = operands[0]
    others = [axis for axis in range(x.rank) if axis not in axes]
    order, outer = [*others, *axes], [x.shape[axis] for axis in others]
    rows = int(np.prod(outer))
    result = work(*(reshape(builders.transpose(y, order), (rows, y.size // rows)) for y in operands))
    return builders.transpose(reshape(result, [*outer, result.shape[1], *[1] * (len(axes) - 1)]), np.argsort(order))


def sort_keys(x: Node, is_rising: bool, nan_is_first: bool) -> Node:
    """Keys without NaN, whose largest belong to the elements that come first."""
    if x.dtype != F32:
        return subtract(-1, as_integers(x)) if is_rising else as_integers(x)
    # The key of NaN is infinite, so no other key on that side may be.
    clip, side = (ops.Minimum, 1) if nan_is_first else (ops.Maximum, -1)
    x = builders.multiply(x, -1) if is_rising else x
    others = elementwise(clip, x, side * float(np.finfo(F32).max))
    return elementwise(ops.Select, exact_ops.IsNan(x), side * np.inf, others)


def stable_order(keys: Node, count: int) -> Node:
    """The positions of each row's `count` largest keys, largest first, and equal ones from left to right.

    Intel's compiler ignores a TopK's `stable`. So each search by value is followed by one among distinct integers.
    """
    length = keys.shape[1]
    if count == length:
        return _whole_order(keys)
    last = Pick(keys, narrow(Largest(keys, count), 1, count - 1, count))
    leftmost = constant(np.arange(length, 0, -1)[None], I32)
    ranks = multiply(as_integers(equal(keys, last)), leftmost)
    if count == 1:
        return Largest(ranks, 1)
    chosen = Largest(select(elementwise(ops.Less, last, keys), add(leftmost, length), ranks), count)
    return Pick(chosen, _whole_order(Pick(keys, chosen)))


def _whole_order(keys: Node) -> Node:
    order: Node = Largest(keys, length := keys.shape[1])
    if length == 1:
        return order
    falling = Pick(keys, order)
    previous = builders.concat([narrow(falling, 1, 0, 1), narrow(falling, 1, 0, length - 1)], 1)
    runs = exact_ops.RunningSum(as_integers(of_integers(ops.NotEqual, falling, previous)))  # It numbers the values.
    if length**2 <= LARGEST_INTEGER:
        return Pick(order, Largest(subtract(multiply(runs, -length), order), length))
    # A value's number and a position do not fit one int32. So this is a radix sort by that number, low digits first.
    ranks, bits = Pick(runs, Largest(negated(order), length)), 31 - length.bit_length()
    order = places = constant(np.broadcast_to(np.arange(length), keys.shape), I32)
    for shift in range(0, length.bit_length(), bits):
        digits = bitwise_and(shift_right(Pick(ranks, order), shift), 2**bits - 1)
        order = Pick(order, Largest(subtract(multiply(digits, -length), places), length))
    return order


def extreme(x: Node, axes: Sequence[int], is_least: bool) -> Node:
    """The maximum or minimum along the axes, which are kept. OpenVINO's own round integers, and lose NaN and -inf."""
    return along(axes, lambda rows: Pick(rows, Largest(sort_keys(rows, is_least, nan_is_first=True), 1)), x)
