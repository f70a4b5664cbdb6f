"""Reads and writes of windows, and of rows, at indices."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, Shape, with_length
from jax_npu.compiler.lowering.positions import in_range, known_starts, positions_from, row_to_write, take
from jax_npu.compiler.lowering.rules import Operands, lowers
from jax_npu.compiler.lowering.segment_sums import segment_sum

_SCATTERED = "it writes at more than one place"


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
    """Lowers an update of one slice, such as `cache.at[:, position]`, of listed rows, or of a row per sequence."""
    operand, indices, update = op.inputs[:3]
    if not is_plain_set(op):
        return segment_sum(op, node)
    numbers = hlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    axes = numbers.scattered_dims_to_operand_dims
    columns = {axis: slice(column, None, len(axes)) for column, axis in enumerate(axes)}
    known = {axis: known_starts(indices, node, pick) for axis, pick in columns.items()}
    listed = _listed_axis(op, numbers, known)
    batch = _batch_axis(op, numbers, known) if listed is None else None
    part = _aligned(node(update), numbers, len(op.shape), listed or batch)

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
    if batch is not None:
        windows = _by_member(windows, part.shape, batch)
    return reduce(ops.Assume, conditions, _update(node(operand), part, windows))


def update_of(write: Op) -> Op:
    """The new values that a `scatter` or a `dynamic_update_slice` writes into its first input."""
    return write.inputs[2 if write.name == "scatter" else 1]


def is_plain_set(scatter: Op) -> bool:
    block = scatter.operation.regions[0].blocks[0]
    return len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]


def _by_member(windows: dict[int, Node], part: Shape, batch: int) -> dict[int, Node]:
    """Reshapes the positions that vary so that they lie along the batch axis. Each member may choose only one row."""
    varying = [axis for axis in windows if builders.array_of(windows[axis]) is None]
    if len(varying) > 1 or any(part[axis] > 1 for axis in varying):
        raise Unsupported(_SCATTERED)
    shape = with_length((1,) * len(part), batch, part[batch])
    return windows | {axis: builders.reshape(windows[axis], shape) for axis in varying}


def _listed_axis(op: Op, numbers: Any, known: Mapping[int, np.ndarray | None]) -> int | None:
    """The axis along which several rows are written at a list of positions, as in `cache.at[:, positions]`."""
    indices, varying = op.inputs[1], [axis for axis, starts in known.items() if starts is None or np.ptp(starts)]
    is_list = len(indices.shape) == 2 and indices.shape[0] > 1 and numbers.index_vector_dim == 1
    if not is_list or numbers.input_batching_dims or len(varying) != 1 or known[varying[0]] is not None:
        return None
    return varying[0] if varying[0] in numbers.inserted_window_dims else None


def _batch_axis(op: Op, numbers: Any, known: Mapping[int, np.ndarray | None]) -> int | None:
    """The axis whose members get one write each, by `vmap` or by `.at[arange(n), ...]`. None for a single write."""
    indices = op.inputs[1]
    if indices.size == len(known):
        return None
    counted = [axis for axis, starts in known.items() if np.array_equal(np.asarray(starts), range(op.shape[axis]))]
    for axis in (*numbers.input_batching_dims, *(axis for axis in counted if axis in numbers.inserted_window_dims)):
        if indices.shape == (op.shape[axis], len(known)) and numbers.index_vector_dim == 1:
            return axis
    raise Unsupported(_SCATTERED)


def _aligned(update: Node, numbers: Any, rank: int, batch: int | None) -> Node:
    """The update, with its axes where the operand has them."""
    spanned = (axis for axis in range(rank) if axis not in numbers.inserted_window_dims + numbers.input_batching_dims)
    places = [next(spanned) if axis in numbers.update_window_dims else batch or 0 for axis in range(update.rank)]
    lengths = [math.prod(n for n, place in zip(update.shape, places, strict=True) if place == i) for i in range(rank)]
    return builders.reshape(builders.transpose(update, np.argsort(places)), lengths)
