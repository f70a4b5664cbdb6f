"""Finds the values of which a function, or a trip of a loop, replaces only some rows, as it does in a KV cache.

The device copy of such a *state* is patched: the rows that are listed here are copied to it from the new value. So
listing a row that did not change is harmless. What must be proved is that no other row changes or moves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.groups import RUNS, WRITES
from jax_npu.compiler.hlo.program import Block, Op, downstream
from jax_npu.compiler.ir.ops import Input
from jax_npu.compiler.ir.types import FLOATS, Shape, long_axes, with_length
from jax_npu.compiler.lowering.indexing import is_plain_set, update_of
from jax_npu.compiler.lowering.positions import known_starts, positions_from
from jax_npu.compiler.lowering.rules import Operands

Write = tuple[int, Op]  # An axis, and a helper op that lists positions along it.
Start = tuple[Op, slice]  # An op, and which of its elements say where a window starts.


@dataclass(frozen=True)
class State:
    block: Block
    writes: tuple[Write, ...]
    argument: int  # The function's argument that is its first value, or -1.
    result: int  # The function's result that is its last value, or -1.
    views: tuple[Op, ...]  # The ops that show a part of it.


@dataclass(frozen=True)
class _Part:
    """A value that equals a box cut from `source`, except in the rows that `writes` lists."""

    source: Op
    corner: Shape
    shape: Shape
    writes: dict[Write, None] = field(default_factory=dict, compare=False)
    gaps: frozenset[int] = frozenset()  # When a stack is rebuilt in a new buffer, the layers not yet written.

    def axes_in(self, op: Op) -> dict[int, int]:
        """For each long axis of an op with this value, the axis of `source`."""
        return dict(zip(long_axes(op.shape), long_axes(self.shape), strict=True))

    def narrowed(self, op: Op, starts: Shape, lengths: Shape) -> "_Part":
        corner, shape = list(self.corner), list(self.shape)
        for axis, own in self.axes_in(op).items():
            corner[own], shape[own] = corner[own] + starts[axis], lengths[axis]
        return replace(self, corner=tuple(corner), shape=tuple(shape))

    def with_writes(self, *others: "_Part") -> "_Part":
        return replace(self, writes=dict.fromkeys(write for part in (self, *others) for write in part.writes))


def states_of(main: Block, node: Operands) -> dict[Op, State]:
    """The states among the function's arguments, and among the values that its outermost loops carry."""
    states = dict(_states_in(main, node))
    returned = {(op.inputs[0], op.index): index for index, op in enumerate(main.results) if op.name == "result"}
    for loop in (op for op in main.ops if op.name == "while"):
        for source, state in _states_in(loop.blocks[1], node):
            if state.result == source.index:
                argument = first.index if (first := loop.inputs[source.index]).name == "argument" else -1
                states[source] = replace(state, argument=argument, result=returned.get((loop, source.index), -1))
    return states


def _states_in(block: Block, node: Operands) -> Iterator[tuple[Op, State]]:
    """Yields each argument of which a result is an update, as if the block were the function."""
    sources = [op for op in block.arguments if op.dtype in FLOATS and op.size and op not in node.known]
    parts = {op: _Part(op, (0,) * len(op.shape), op.shape) for op in sources}
    wholes = dict(parts)
    # A region is told the rows as it starts, so they must not depend on what a region computes.
    late = downstream(block.ops, (op for op in block.ops if op.is_dot or op.blocks))
    for op in block.ops:
        if op.size and any(x in parts for x in op.inputs) and (part := _follow(op, parts, late, node)):
            parts[op] = part
    for index, op in enumerate(block.results):
        if (part := parts.get(op)) and part == wholes[part.source] and op.shape == part.shape and part.writes:
            views = (x for x, other in parts.items() if other.source is part.source and x.name in RUNS)
            yield part.source, State(block, tuple(part.writes), part.source.index, index, tuple(views))


def _follow(op: Op, parts: dict[Op, _Part], late: set[Op], node: Operands) -> _Part | None:
    if op.name in WRITES and len(op.types) == 1:
        return _written(op, parts, late, node)
    operands = [parts.get(x) for x in (op.inputs[1:] if op.name == "select" else op.inputs)]
    known = [part for part in operands if part and not part.gaps]
    if not (first := operands[0]) or first.gaps:
        return None
    match op.name:
        case "reshape" | "broadcast_in_dim" if _long_lengths(op.shape) == _long_lengths(first.shape):
            axes = op.ints("broadcast_dimensions")
            return first if list(axes) == sorted(axes) else None
        case "slice" if set(op.ints("strides")) == {1}:
            return first.narrowed(op.inputs[0], op.ints("start_indices"), op.shape)
        case "dynamic_slice":
            corner = _corner(_starts(op.inputs[1:]), op.inputs[0], op.shape, node)
            return None if corner is None else first.narrowed(op.inputs[0], corner, op.shape)
        case "select" if operands[1] == first:
            return first.with_writes(*known)
        case "concatenate" if len(known) == len(operands) and op.inputs[0].shape == first.shape:
            axis = op.attribute("dimension").value
            starts = accumulate((x.shape[axis] for x in op.inputs), initial=first.corner[axis])
            expected = [
                _Part(first.source, with_length(first.corner, axis, at), x.shape)
                for x, at in zip(op.inputs, starts, strict=False)
            ]
            return replace(first.with_writes(*known), shape=op.shape) if known == expected else None
    return None


def _written(op: Op, parts: dict[Op, _Part], late: set[Op], node: Operands) -> _Part | None:
    target, update = op.inputs[0], update_of(op)
    lengths, starts = _window(op)
    old, new = parts.get(target), parts.get(update)
    if (corner := _corner(starts, target, lengths, node)) is None:
        return _with_rows(old, target, lengths, starts, late, node) if old and not old.gaps else None

    # A window at a known place must put back the part that it came from, as a layer's cache goes back into its stack.
    if not new or new.gaps or _long_lengths(lengths) != _long_lengths(update.shape):
        return None
    is_one_window = op.inputs[1] in node.known and op.inputs[1].size == len(starts)
    if op.name == "scatter" and not (is_plain_set(op) and is_one_window):
        return None
    if not old and op.shape == new.source.shape:
        old = _Part(new.source, (0,) * len(op.shape), op.shape, gaps=frozenset(range(op.shape[0])))
    if not old or replace(old.narrowed(target, corner, lengths), gaps=frozenset()) != new:
        return None
    filled = range(corner[0], corner[0] + lengths[0]) if lengths[1:] == op.shape[1:] else ()
    return replace(old.with_writes(new), gaps=old.gaps.difference(filled))


def _with_rows(
    old: _Part, target: Op, lengths: Shape, starts: dict[int, Start], late: set[Op], node: Operands
) -> _Part | None:
    """Notes a write at a place that varies. Of its indexed axes, it takes the one with the fewest rows to copy."""
    choices = []
    for axis, own in old.axes_in(target).items():
        if axis in starts and starts[axis][0] not in late and target.shape[axis] == old.source.shape[own]:
            start, pick = starts[axis]
            rows = positions_from(start, target.shape[axis] - lengths[axis], lengths[axis], node, pick)
            if isinstance(rows, Input):
                choices.append((rows.size / target.shape[axis], own, rows.source))
    if not choices:
        return None
    _, axis, helper = min(choices, key=lambda choice: choice[0])
    return replace(old, writes=old.writes | {(axis, helper): None})


def _window(op: Op) -> tuple[Shape, dict[int, Start]]:
    """The lengths of a window that the op writes, and where windows start along the axes that have an index."""
    if op.name == "dynamic_update_slice":
        return op.inputs[1].shape, _starts(op.inputs[2:])
    _, indices, update = op.inputs[:3]
    numbers = hlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    spans = iter(update.shape[axis] for axis in numbers.update_window_dims)
    single = numbers.inserted_window_dims + numbers.input_batching_dims
    lengths = tuple(1 if axis in single else next(spans) for axis in range(len(op.shape)))
    axes = numbers.scattered_dims_to_operand_dims if numbers.index_vector_dim >= len(indices.shape) - 1 else []
    return lengths, {axis: (indices, slice(column, None, len(axes))) for column, axis in enumerate(axes)}


def _starts(indices: Sequence[Op]) -> dict[int, Start]:
    return {axis: (x, slice(None)) for axis, x in enumerate(indices)}


def _corner(starts: dict[int, Start], whole: Op, lengths: Shape, node: Operands) -> Shape | None:
    """Where a window starts, if that is known and in range."""
    corner = [0] * len(lengths)
    for axis, (start, pick) in starts.items():
        if (known := known_starts(start, node, pick)) is None:
            if lengths[axis] < whole.shape[axis]:
                return None
        elif not known.size or np.ptp(known) or not 0 <= known[0] <= whole.shape[axis] - lengths[axis]:
            return None
        else:
            corner[axis] = int(known[0])
    return tuple(corner)


def _long_lengths(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
