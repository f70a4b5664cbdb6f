"""Builds sorts, searches and extremes for an exported model, with XLA's order of ties and of NaN."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_npu.compiler.ir import builders, hostless_ops, ops
from jax_npu.compiler.ir.builders import constant, elementwise, narrow, reshape
from jax_npu.compiler.ir.hostless_ops import TakeAlongAxis, TopK
from jax_npu.compiler.ir.integer_builders import (
    LARGEST_INTEGER,
    add,
    as_integers,
    bitwise_and,
    equal,
    multiply,
    negated,
    of_integers,
    select,
    shift_right,
    subtract,
)
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, I32


def along(axes: Sequence[int], work: Callable[..., Node], *operands: Node) -> Node:
    """Flattens the operands to (other axes, these axes), calls `work`, and restores the layout.

    The columns of the result lie along `axes[0]`.
    """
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
    return elementwise(ops.Select, hostless_ops.IsNan(x), side * np.inf, others)


def stable_order(keys: Node, count: int) -> Node:
    """The positions of each row's `count` largest keys, largest first, and equal ones from left to right.

    Intel's compiler ignores a TopK's `stable`. So each search by value is followed by one among distinct integers.
    """
    length = keys.shape[1]
    if count == length:
        return _whole_order(keys)
    last = TakeAlongAxis(keys, narrow(TopK(keys, count), 1, count - 1, count))
    leftmost = constant(np.arange(length, 0, -1)[None], I32)
    ranks = multiply(as_integers(equal(keys, last)), leftmost)
    if count == 1:
        return TopK(ranks, 1)
    chosen = TopK(select(elementwise(ops.Less, last, keys), add(leftmost, length), ranks), count)
    return TakeAlongAxis(chosen, _whole_order(TakeAlongAxis(keys, chosen)))


def _whole_order(keys: Node) -> Node:
    order: Node = TopK(keys, length := keys.shape[1])
    if length == 1:
        return order
    falling = TakeAlongAxis(keys, order)
    previous = builders.concat([narrow(falling, 1, 0, 1), narrow(falling, 1, 0, length - 1)], 1)
    runs = hostless_ops.CumSum(as_integers(of_integers(ops.NotEqual, falling, previous)))  # It numbers the values.
    if length**2 <= LARGEST_INTEGER:
        return TakeAlongAxis(order, TopK(subtract(multiply(runs, -length), order), length))
    # A value's number and a position do not fit one int32. So this is a radix sort by that number, low digits first.
    ranks, bits = TakeAlongAxis(runs, TopK(negated(order), length)), 31 - length.bit_length()
    order = places = constant(np.broadcast_to(np.arange(length), keys.shape), I32)
    for shift in range(0, length.bit_length(), bits):
        digits = bitwise_and(shift_right(TakeAlongAxis(ranks, order), shift), 2**bits - 1)
        order = TakeAlongAxis(order, TopK(subtract(multiply(digits, -length), places), length))
    return order


def extreme(x: Node, axes: Sequence[int], is_least: bool) -> Node:
    """The maximum or minimum along the axes, which are kept. OpenVINO's own round integers, and lose NaN and -inf."""
    return along(axes, lambda rows: TakeAlongAxis(rows, TopK(sort_keys(rows, is_least, nan_is_first=True), 1)), x)
