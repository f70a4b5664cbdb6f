"""Builds the nodes of `exact_ops`, and from them what OpenVINO lacks: exact quotients, and stable orders."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jax_npu.compiler.ir import builders, exact_ops, ops
from jax_npu.compiler.ir.builders import constant, elementwise, narrow, reshape
from jax_npu.compiler.ir.exact_ops import Largest, Pick
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, I32

LEAST_INTEGER, LARGEST_INTEGER = -(2**31), 2**31 - 1
_LONGEST_ORDER = 46340  # The square of this fits int32.


def of_integers(op: Callable[..., ops.Elementwise], *operands: Node | int) -> Node:
    """Like `builders.elementwise`, but a plain number becomes an int32."""
    rank = max(x.rank for x in operands if isinstance(x, Node))
    return elementwise(op, *(x if isinstance(x, Node) else constant(np.full((1,) * rank, x), I32) for x in operands))


add = partial(of_integers, exact_ops.IntegerAdd)
subtract = partial(of_integers, exact_ops.IntegerSubtract)
multiply = partial(of_integers, exact_ops.IntegerMultiply)
maximum = partial(of_integers, exact_ops.IntegerMaximum)
minimum = partial(of_integers, exact_ops.IntegerMinimum)
bitwise_and = partial(of_integers, exact_ops.BitwiseAnd)
bitwise_xor = partial(of_integers, exact_ops.BitwiseXor)
shift_left = partial(of_integers, exact_ops.BitwiseLeftShift)
shift_right = partial(of_integers, exact_ops.BitwiseRightShift)
select = partial(of_integers, ops.Select)
equal = partial(of_integers, ops.Equal)
greater = partial(of_integers, ops.Greater)


def negated(x: Node) -> Node:
    return subtract(0, x)


def magnitude(x: Node) -> Node:
    return maximum(x, negated(x))


def quotient(a: Node, b: Node) -> Node:
    """a / b as XLA has it: rounded towards zero, and -1 if b is 0.

    It divides the magnitudes in two steps, the upper 23 bits first. The second step may be off by one, which the
    remainder shows.
    """
    is_negative, divisor = greater(0, a), maximum(magnitude(b), 1)
    rest = maximum(a, subtract(-1, a))  # For a negative a this is |a| - 1, since |a| itself may not fit.
    upper = shift_left(of_integers(exact_ops.IntegerDivide, shift_right(rest, 8), divisor), 8)
    lower = of_integers(exact_ops.IntegerDivide, subtract(rest, multiply(upper, divisor)), divisor)
    guess = add(upper, lower)
    rest = add(subtract(rest, multiply(guess, divisor)), select(is_negative, 1, 0))
    size = add(guess, select(greater(divisor, rest), shift_right(rest, 31), 1))
    signed = select(greater(0, bitwise_xor(a, b)), negated(size), size)
    return select(equal(b, 0), -1, select(equal(b, LEAST_INTEGER), select(equal(a, b), 1, 0), signed))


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
        x = select(x, 1, 0) if x.dtype == BOOL else x
        return subtract(-1, x) if is_rising else x
    # The key of NaN is infinite, so no other key on that side may be.
    clip, side = (ops.Minimum, 1) if nan_is_first else (ops.Maximum, -1)
    others = elementwise(clip, builders.multiply(x, -1) if is_rising else x, side * float(np.finfo(F32).max))
    return elementwise(ops.Select, exact_ops.IsNan(x), side * np.inf, others)


def stable_order(keys: Node, count: int) -> Node:
    """The positions of each row's `count` largest keys, largest first, and equal ones from left to right.

    Intel's compiler ignores a TopK's `stable`. So each search by value is followed by one among distinct integers.
    """
    length = keys.shape[1]
    if count > _LONGEST_ORDER:
        raise Unsupported(f"it sorts more than {_LONGEST_ORDER} elements")
    if count == length:
        return _whole_order(keys)
    last = Pick(keys, narrow(Largest(keys, count), 1, count - 1, count))
    leftmost = constant(np.arange(length, 0, -1)[None], I32)
    ranks = select(equal(keys, last), leftmost, 0)
    if count == 1:
        return Largest(ranks, 1)
    chosen = Largest(select(elementwise(ops.Less, last, keys), add(leftmost, length), ranks), count)
    return Pick(chosen, _whole_order(Pick(keys, chosen)))


def _whole_order(keys: Node) -> Node:
    order = Largest(keys, length := keys.shape[1])
    if length == 1:
        return order
    falling = Pick(keys, order)
    previous = builders.concat([narrow(falling, 1, 0, 1), narrow(falling, 1, 0, length - 1)], 1)
    runs = exact_ops.RunningSum(select(equal(falling, previous), 0, -length))  # It falls at each new value.
    return Pick(order, Largest(subtract(runs, order), length))


def extreme(x: Node, axes: Sequence[int], is_least: bool) -> Node:
    """The maximum or minimum along the axes, which are kept. OpenVINO's own round integers, and lose NaN and -inf."""
    return along(axes, lambda rows: Pick(rows, Largest(sort_keys(rows, is_least, nan_is_first=True), 1)), x)
