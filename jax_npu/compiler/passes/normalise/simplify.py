"""Puts the graph in a normal form, so that each pattern is written once."""

import math
from itertools import accumulate, chain, product
from operator import itemgetter

import numpy as np

from jax_npu.compiler.ir import builders, hostless_ops, ops
from jax_npu.compiler.ir.builders import add, broadcast, constant, folded, multiply, reshape, transpose, unbroadcast
from jax_npu.compiler.ir.node import Node, Trait

_HIGHEST_RANK = 5  # Merging two transposes must not make one of a higher rank than this.
_NEUTRAL: dict[type[Node], float] = {ops.Add: 0.0, ops.Multiply: 1.0, ops.Maximum: -math.inf, ops.Minimum: math.inf}
_NEUTRAL |= {hostless_ops.IntegerAdd: 0, hostless_ops.IntegerMultiply: 1, hostless_ops.BitwiseAnd: -1}
_NEUTRAL |= dict.fromkeys(
    [hostless_ops.BitwiseLeftShift, hostless_ops.BitwiseRightShift, hostless_ops.IntegerSubtract], 0
)


def merge_movement(node: Node) -> Node | None:
    """Builds a movement of data anew. The builders merge such ops, but an operand may have changed since."""
    match node:
        case ops.Reshape(x, shape):
            remade = reshape(x, shape)
        case ops.Transpose(x, order):
            remade = transpose(x, order)
        case ops.Broadcast(x, shape):
            remade = broadcast(x, shape)
        case ops.Slice(x, ranges):
            remade = builders.take_ranges(x, ranges)
        case _:
            return None
    return None if type(remade) is type(node) and remade.inputs == node.inputs else remade


def merge_transposes(node: Node) -> Node | None:
    """Makes one transpose of two that have a reshape between them, if that only splits or merges axes."""
    match node:
        case ops.Transpose(ops.Reshape(ops.Transpose(x, first) as moved) as view, second) if (
            max(view.users, moved.users) <= 1
        ):
            pieces = []  # For each of the finest axes: its place in x, its place in the result, and its length.
            for old, new in builders.axis_groups(moved.shape, view.shape):
                if min(len(old), len(new)) > 1:
                    return None
                for before, after in product(old, new):
                    pieces.append((first[before], second.index(after), min(moved.shape[before], view.shape[after])))
            if len(pieces) <= _HIGHEST_RANK:
                start, end = (sorted(pieces, key=itemgetter(column)) for column in (0, 1))
                split = reshape(x, [length for *_, length in start])
                return reshape(transpose(split, map(start.index, end)), node.shape)
    return None


def slice_of_concat(node: Node) -> Node | None:
    """Takes a slice that lies within one part of a concatenation from that part."""
    match node:
        case ops.Slice(ops.Concat(parts, axis), ranges):
            wanted, start = ranges[axis], 0
            for part in parts:
                if start <= wanted[0] and wanted[-1] < start + part.shape[axis]:
                    inside = range(wanted[0] - start, wanted[-1] - start + 1, wanted.step)
                    return builders.take_ranges(part, [*ranges[:axis], inside, *ranges[axis + 1 :]])
                start += part.shape[axis]
    return None


def whole_parts_of_concat(node: Node) -> Node | None:
    """Joins anew the parts that a slice takes whole. An unrolled `scan` would else copy its outputs in each trip."""
    match node:
        case ops.Slice(ops.Concat(parts, axis), ranges) if node.cut_axes == [axis] and ranges[axis].step == 1:
            starts = [0, *accumulate(part.shape[axis] for part in parts)]
            if ranges[axis].start in starts and ranges[axis].stop in starts:
                taken = parts[starts.index(ranges[axis].start) : starts.index(ranges[axis].stop)]
                pieces = (x.parts if isinstance(x, ops.Concat) and x.axis == axis else (x,) for x in taken)
                return builders.concat([*chain(*pieces)], axis)
    return None


def implicit_broadcast(node: Node) -> Node | None:
    """Drops the broadcasts before an elementwise op, which broadcasts its operands by itself."""
    if isinstance(node, ops.Elementwise) and any(isinstance(x, ops.Broadcast) for x in node.inputs):
        return broadcast(folded(node.on(*map(unbroadcast, node.inputs))), node.shape)
    return None


def constant_on_the_right(node: Node) -> Node | None:
    """Turns arithmetic with a constant into `x + constant` or `x * constant` where it can."""
    match node:
        case ops.Subtract(x, ops.Constant(value)):
            return add(x, constant(-value))
        case ops.Divide(x, ops.Constant(value)):
            with np.errstate(all="ignore"):  # An infinity sends the op to the host later on.
                return multiply(x, constant(1 / value))
        case ops.Binary(ops.Constant() as x, y) if node.has(Trait.COMMUTATIVE) and not isinstance(y, ops.Constant):
            return node.on(y, x)
    return None


def identity(node: Node) -> Node | None:
    """Removes an op that returns one of its operands."""
    match node:
        case ops.Binary(x, ops.Constant(value)) if type(node) in _NEUTRAL and (value == _NEUTRAL[type(node)]).all():
            return broadcast(x, node.shape)
        case ops.Add(x, ops.Subtract(ops.FakeQuantize() as rounded, y)) if x is y:  # A straight-through estimator.
            return broadcast(rounded, node.shape)
        case ops.Select(ops.Constant(scalar=float(always)), on_true, on_false):
            return broadcast(on_true if always else on_false, node.shape)
    return None


def sum_to_mean(node: Node) -> Node | None:
    """Turns a scaled sum into a mean, since a sum may overflow where its mean does not."""
    match node:
        case ops.Multiply(ops.ReduceSum(x, axes) as total, ops.Constant(scalar=float(scale))):
            scale *= x.size / total.size
            mean = ops.ReduceMean(x, axes)
            return mean if math.isclose(scale, 1, rel_tol=1e-6) else multiply(mean, scale)
    return None


def floats_from_port(node: Node) -> Node | None:
    """Converts an input such as int16 sound to floats at once. Intel's compiler cannot convert int16 to int32."""

    def as_floats(x: Node) -> Node | None:
        if isinstance(x, ops.Input) and x.source.dtype.itemsize <= 2:
            return ops.Input(x.shape, x.source)
        if isinstance(x, ops.Movement) and all(parts := [*map(as_floats, x.inputs)]):
            return x.on(*filter(None, parts))
        return None

    return as_floats(node.x) if isinstance(node, hostless_ops.FromInteger) else None


RULES = (
    merge_movement,
    merge_transposes,
    slice_of_concat,
    implicit_broadcast,
    constant_on_the_right,
    identity,
    sum_to_mean,
)
FOR_ANY_TYPE = (merge_movement, slice_of_concat, whole_parts_of_concat, implicit_broadcast, identity, floats_from_port)
