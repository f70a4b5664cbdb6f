"""Gathers, along one axis or several."""

import math
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, without_repeats
from jax_npu.compiler.lowering.positions import flat_positions, known_starts, positions_from, take
from jax_npu.compiler.lowering.rules import Operands, as_result, lowers


def gathers_points(op: Op) -> bool:
    """Whether the op is a gather that indexes more than one axis. That pays on the device only between two dots."""
    if op.name != "gather":
        return False
    numbers = hlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
    return len(numbers.start_index_map) != 1 or bool(numbers.operand_batching_dims)


@lowers("gather")
def _gather(op: Op, node: Operands) -> Node:
    x, indices = node(op.inputs[0]), op.inputs[1]
    numbers = hlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
    if gathers_points(op):
        return _gather_points(op, numbers, node)
    (axis,), sizes = numbers.start_index_map, op.ints("slice_sizes")
    x = builders.take_ranges(x, [range(x.shape[i] if i == axis else n) for i, n in enumerate(sizes)])
    taken = take(x, positions_from(indices, x.shape[axis] - sizes[axis], sizes[axis], node), axis)

    # Name each axis of `taken` by where it goes in the result.
    batch = [i for i in range(len(op.shape)) if i not in numbers.offset_dims]
    offsets = iter(numbers.offset_dims)
    order = []
    for i in range(x.rank):
        order += batch if i == axis else []
        order += [] if i in numbers.collapsed_slice_dims else [next(offsets)]
    return as_result(taken, op, order)


def _gather_points(op: Op, numbers: Any, node: Operands) -> Node:
    """Lowers `take_along_axis`, `x[rows, columns]` or `vmap(dynamic_slice)` as one take from the axes it indexes."""
    (operand, indices), sizes = op.inputs, op.ints("slice_sizes")
    indexed, batch = numbers.start_index_map, [i for i in range(len(op.shape)) if i not in numbers.offset_dims]
    if not indexed or numbers.index_vector_dim < len(indices.shape) - 1 or operand.size >= 2**31:
        raise Unsupported("its indices cannot be turned into one list of int32 positions")
    # In `x[rows, 1:4, columns]`, the slice is a window whose start is an index too.
    wide = sorted(axis for axis in indexed if sizes[axis] > 1)
    windows = {axis: window for axis in wide if (window := _fixed_window(op, indexed, axis, node))}
    moving = [axis for axis in wide if axis not in windows]  # Each element of these windows gets its own position.
    grid = tuple(op.shape[i] for i in batch)
    members = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    known = without_repeats(node.known[indices].reshape(*grid, -1)) if indices in node.known else None
    # Heads usually share their relative positions, and then one list of positions serves them all.
    shared = {axis: place for axis, place in members.items() if known is not None and known.shape[place] == 1}
    grid = tuple(1 if place in shared.values() else n for place, n in enumerate(grid))
    merged = sorted({*members, *indexed} - shared.keys() - windows.keys())
    stride = {axis: math.prod(operand.shape[i] for i in merged if i > axis) for axis in merged}

    counts = np.indices(grid, sparse=True)
    offsets = sum((counts[members[i]] * stride[i] for i in merged if i in members), np.zeros(grid, np.int64))
    within = np.tensordot([stride[i] for i in moving], np.indices([sizes[i] for i in moving]), 1).astype(np.int64)
    offsets = offsets.reshape(-1, 1) + within.ravel()
    lengths = tuple(operand.shape[i] - sizes[i] + 1 for i in indexed)
    strides = tuple(stride.get(i, 0) for i in indexed)
    if known is None:
        positions = flat_positions(indices, lengths, strides, offsets, node)
    else:
        clamped = np.clip(known.astype(np.float64), 0, np.subtract(lengths, 1))
        positions = builders.constant((offsets + np.broadcast_to(clamped @ strides, grid).reshape(-1, 1)).ravel(), I32)

    kept = [axis for axis in range(len(sizes)) if axis not in merged and axis not in shared]
    ranges = [windows.get(i, range(sizes[i] if i in kept else n)) for i, n in enumerate(operand.shape)]
    x = builders.take_ranges(node(operand), ranges)
    table = [math.prod(x.shape[axis] for axis in axes) for axes in (shared, merged, kept)]
    taken = take(builders.reshape(builders.transpose(x, [*shared, *merged, *kept]), table), positions, 1)

    dropped = {*numbers.collapsed_slice_dims, *members}
    places = dict(zip((axis for axis in range(x.rank) if axis not in dropped), numbers.offset_dims, strict=True))
    order = [batch[place] for place in shared.values()]
    order += [i for i in (*batch, *(places[axis] for axis in moving)) if i not in order]
    order += [i for i in places.values() if i not in order]
    return as_result(taken, op, order)


def _fixed_window(op: Op, indexed: list[int], axis: int, node: Operands) -> range | None:
    size = op.ints("slice_sizes")[axis]
    if size == op.inputs[0].shape[axis]:
        return range(size)
    starts = known_starts(op.inputs[1], node, slice(indexed.index(axis), None, len(indexed)))
    if starts is None or np.ptp(starts):
        return None
    start = int(np.clip(starts[0], 0, op.inputs[0].shape[axis] - size))
    return range(start, start + size)
