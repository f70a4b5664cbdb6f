"""Reads and writes of windows, and of rows, at indices."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.caches.writes import has_index_columns, is_plain_set, scatter_numbers
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, Shape, long_axes, with_length
from jax_npu.compiler.lowering.positions import in_range, known_starts, positions_from, row_to_write, take
from jax_npu.compiler.lowering.rules import Operands, lowers
from jax_npu.compiler.lowering.scatter_sums import scatter_sum

_SCATTERED = "it writes at more than one place"
_MOST_MEMBERS = 64  # Each member of a batch that gets several rows adds its own nodes to the graph.


def _windows(starts: Sequence[Op], whole: Shape, part: Shape, node: Operands) -> dict[int, Node]:
    """The positions that a window covers, along each axis that it does not fill."""
    return {
        i: positions_from(at, whole[i] - part[i], part[i], node) for i, at in enumerate(starts) if part[i] < whole[i]
    }


@lowers("dynamic_slice")
def _dynamic_slice(op: Op, node: Operands) -> Node:
    x = node(op.inputs[0])
    for axis, positions in _windows(op.inputs[1:], x.shape, op.shape, node).items():
        x = take(x, positions, axis)
    return x


@lowers("dynamic_update_slice")
def _dynamic_update_slice(op: Op, node: Operands) -> Node:
    x, update = map(node, op.inputs[:2])
    return _update(x, update, _windows(op.inputs[2:], x.shape, update.shape, node))


def _update(x: Node, update: Node, windows: dict[int, Node]) -> Node:
    """Writes one axis at a time, those with known positions outermost, so that later slices can see through them."""
    if not windows:
        return update
    axis = min(windows, key=lambda axis: builders.array_of(windows[axis]) is None)
    positions, others = windows[axis], {i: p for i, p in windows.items() if i != axis}
    part = _update(take(x, positions, axis), update, others) if others else update
    if (known := builders.array_of(positions)) is None:
        if part.shape[axis] > 1:
            return ops.Update(x, positions, part, axis)
        # `_by_member` has already shaped the positions of a batch.
        position = builders.reshape(positions, [1] * x.rank) if positions.size == 1 else positions
        return ops.SetRow(x, position, part, axis)
    before = builders.narrow(x, axis, 0, int(known[0]))
    after = builders.narrow(x, axis, int(known[-1]) + 1, x.shape[axis])
    return builders.concat([before, part, after], axis)


@lowers("scatter")
def _scatter(op: Op, node: Operands) -> Node:
    """Lowers an update of one slice, such as `cache.at[:, position]`, of listed rows, or of either per sequence."""
    operand, indices, update = op.inputs[:3]
    if not is_plain_set(op):
        return scatter_sum(op, node)
    numbers = scatter_numbers(op)
    axes = numbers.scattered_dims_to_operand_dims
    columns = {axis: slice(column, None, len(axes)) for column, axis in enumerate(axes)}
    known = {axis: known_starts(indices, node, pick) for axis, pick in columns.items()}
    batch, listed = _batch_and_listed_axes(op, numbers, known)
    part = _aligned(node(update), numbers, len(op.shape), [axis for axis in (batch, listed) if axis is not None])

    windows = {axis: builders.constant(np.arange(n), I32) for axis, n in enumerate(part.shape) if n < op.shape[axis]}
    written = [axis for axis in axes if axis != batch]
    varying = [axis for axis in written if known[axis] is None]
    conditions = []
    for axis in written:
        last, starts = op.shape[axis] - part.shape[axis], known[axis]
        if axis == listed:
            conditions.append(in_range(indices, op.shape[axis] - 1, node, columns[axis]))
            windows[axis] = positions_from(indices, op.shape[axis] - 1, 1, node, columns[axis])
        elif varying == [axis] and part.shape[axis] == 1 and last:
            windows[axis] = row_to_write(indices, last, node, columns[axis])
        elif starts is None:
            conditions.append(in_range(indices, last, node, columns[axis]))
            windows |= {axis: positions_from(indices, last, part.shape[axis], node, columns[axis])} if last else {}
        elif np.ptp(starts):
            raise Unsupported(_SCATTERED)
        elif not 0 <= starts[0] <= last:  # XLA drops such a write.
            return node(operand)
        elif last:
            windows[axis] = builders.constant(starts[0] + np.arange(part.shape[axis]), I32)
    x = node(operand)
    return reduce(
        ops.Assume, conditions, _update(x, part, windows) if batch is None else _by_member(x, part, windows, batch)
    )


def _by_member(x: Node, part: Node, windows: dict[int, Node], batch: int) -> Node:
    """Updates each member of a batch at its own positions. A window that varies lists those of all members in turn."""
    varying = [axis for axis in windows if builders.array_of(windows[axis]) is None]
    if len(varying) > 1:
        raise Unsupported(_SCATTERED)
    if all(part.shape[axis] == 1 for axis in varying):
        shape = with_length((1,) * part.rank, batch, part.shape[batch])
        return _update(x, part, windows | {axis: builders.reshape(windows[axis], shape) for axis in varying})
    if x.shape[batch] > _MOST_MEMBERS:
        raise Unsupported(_SCATTERED)
    (axis,), members = varying, []
    for i in range(x.shape[batch]):
        own = builders.narrow(windows[axis], 0, i * part.shape[axis], (i + 1) * part.shape[axis])
        old, new = (builders.narrow(y, batch, i, i + 1) for y in (x, part))
        members.append(_update(old, new, windows | {axis: own}))
    return builders.concat(members, batch)


def _batch_and_listed_axes(
    op: Op, numbers: Any, known: Mapping[int, np.ndarray | None]
) -> tuple[int | None, int | None]:
    """The axes along which a scatter makes several writes, or None. `cache.at[arange(n)[:, None], rows]` has both.

    The members of the batch axis get their own writes, by `vmap` or by `arange`. The listed axis gets rows at a list of
    positions.
    """
    if op.inputs[1].size == len(known):
        return None, None
    if not has_index_columns(op):
        raise Unsupported(_SCATTERED)
    table = op.inputs[1].shape[:-1]
    first, *others = long_axes(table)
    members = np.indices(table)[first].ravel()
    batches = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True))
    counted = (axis for axis in numbers.inserted_window_dims if np.array_equal(np.asarray(known.get(axis)), members))
    batch = batches.get(first, next((axis for axis in counted if op.shape[axis] == table[first]), None))
    lists = [first, *others] if batch is None else others
    if not lists:
        return batch, None
    varying = [axis for axis, starts in known.items() if axis != batch and (starts is None or np.ptp(starts))]
    if len(lists) > 1 or lists[0] in batches or len(varying) != 1:
        raise Unsupported(_SCATTERED)
    if known[varying[0]] is not None or varying[0] not in numbers.inserted_window_dims:
        raise Unsupported(_SCATTERED)
    return batch, varying[0]


def _aligned(update: Node, numbers: Any, rank: int, scattered: Sequence[int]) -> Node:
    """The update, with its axes where the operand has them. Those that count its writes go to the `scattered` axes."""
    spanned = (axis for axis in range(rank) if axis not in numbers.inserted_window_dims + numbers.input_batching_dims)
    counting = iter(scattered)
    places = [
        next(spanned) if axis in numbers.update_window_dims else next(counting) if length > 1 else 0
        for axis, length in enumerate(update.shape)
    ]
    lengths = [math.prod(n for n, place in zip(update.shape, places, strict=True) if place == i) for i in range(rank)]
    return builders.reshape(builders.transpose(update, np.argsort(places)), lengths)
