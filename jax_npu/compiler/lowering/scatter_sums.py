"""Scatters that add, as products with a one-hot matrix.

A graph network sums its messages so, and the gradient of a look-up or of `take_along_axis` is such a scatter.
"""

import math
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.caches.writes import scatter_numbers
from jax_npu.compiler.hlo.program import Op, combines_by, upstream
from jax_npu.compiler.hlo.types import compare, constant, tensor_type
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.lowering.positions import known_starts
from jax_npu.compiler.lowering.rules import Operands, as_result

# A segment sum's products grow with the square of the graph. Up to here they cost less than a second call.
_MOST_PRODUCTS = 2**30
_LEAST_WIDTH = 8  # Narrower rows, such as counts of neighbours, are as quickly summed on the host.
_MOST_PICKS = 16  # A member of a batch that has so few rows is summed without a matmul.
_LARGEST_TABLE = 4096  # The table that joins two digits has 2 * n**1.5 entries for n segments.


def scatter_sum(op: Op, node: Operands) -> Node:
    """Adds whole rows into segments, apart for each member of a batch. Like XLA, it drops ids that are out of range."""
    operand, indices, rows = op.inputs[:3]
    numbers = scatter_numbers(op)
    scattered, windows = numbers.scattered_dims_to_operand_dims, numbers.update_window_dims
    places = [axis for axis in range(len(rows.shape)) if axis not in windows]  # The axes of `rows` that indices list.
    grid = tuple(rows.shape[axis] for axis in places)
    is_plain = sorted(scattered) == numbers.inserted_window_dims and numbers.index_vector_dim == len(grid)
    members = _members(op, numbers, grid, node) if is_plain else {}
    summed = [axis for axis in scattered if axis not in members]
    if not is_plain or len(summed) != 1 or combines_by(op) != "add":
        raise Unsupported("it is a scatter that neither sets values nor adds whole rows")
    others = [axis for axis in range(len(op.shape)) if axis not in (*members, *summed)]
    if [rows.shape[axis] for axis in windows] != [op.shape[axis] for axis in others]:
        raise Unsupported("it adds to parts of rows")

    batch, segments, width = (math.prod(op.shape[axis] for axis in axes) for axes in (members, summed, others))
    count = math.prod(grid) // batch
    # Narrow picks that follow no dot, as in the gradient of a cross entropy, split nothing if the host adds them.
    are_picks = members and count <= _MOST_PICKS and width < _LEAST_WIDTH and any(x.is_dot for x in upstream([rows]))
    if not are_picks and (width < _LEAST_WIDTH or batch * count * segments * max(width, 64) > _MOST_PRODUCTS):
        raise Unsupported("its rows are too many or too narrow to be summed by a matmul")

    order = [*members.values(), *(i for i in range(len(grid)) if i not in members.values())]
    listed = builders.transpose(node(rows), [*(places[i] for i in order), *windows])
    one_hot = _one_hot(indices, grid, scattered.index(*summed), tuple(order), segments, node)
    if are_picks:
        factors = builders.reshape(listed, (batch, count, width, 1))
        sums = builders.multiply(builders.reshape(one_hot, (batch, count, 1, segments)), factors)
        sums, axes = ops.ReduceSum(sums, (1,)) if count > 1 else sums, [*members, *others, *summed]
    else:
        lead = (batch, count) if members else (count,)
        one_hot = builders.swap_last_axes(builders.reshape(one_hot, (*lead, segments)))
        sums, axes = ops.Matmul(one_hot, builders.reshape(listed, (*lead, width))), [*members, *summed, *others]
    return builders.add(as_result(sums, op, axes), node(operand))


def _members(op: Op, numbers: Any, grid: tuple[int, ...], node: Operands) -> dict[int, int]:
    """The operand's batch axes, by `vmap` or by `.at[arange(n), ...]`, each with its axis in the grid of indices."""
    members = dict(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    scattered = numbers.scattered_dims_to_operand_dims
    for column, axis in enumerate(scattered if len(scattered) > 1 else ()):
        starts = known_starts(op.inputs[1], node, slice(column, None, len(scattered)))
        for place, counts in enumerate(np.indices(grid, sparse=True)):
            fits = place not in members.values() and axis not in members and grid[place] == op.shape[axis]
            if fits and starts is not None and (starts.reshape(grid) == counts).all():
                members[axis] = place
    return members


def _one_hot(
    indices: Op, grid: tuple[int, ...], column: int, order: tuple[int, ...], segments: int, node: Operands
) -> Node:
    """A row for each id in this column of the indices, with the grid's axes in this order.

    To copy less, the host sends `id // base` and `id % base`, each one-hot.
    """
    count = math.prod(grid)
    if indices in node.known:
        ids = node.known[indices].reshape(*grid, -1)[..., column].transpose(order)
        return builders.constant(ids.reshape(-1, 1) == np.arange(segments))
    base = math.isqrt(segments - 1) + 1

    def build(value: Any) -> ir.Value:
        def typed(*shape: int) -> ir.Type:
            return tensor_type(shape, np.int64)

        flat = hlo.reshape(typed(indices.size), hlo.convert(typed(*indices.shape), value))
        ids = hlo.reshape(typed(*grid), hlo.slice(flat, [column], [indices.size], [indices.size // count]))
        listed = hlo.reshape(typed(count), hlo.transpose(ids, list(order)))
        every = hlo.broadcast_in_dim(wide := typed(count, base), listed, [0])
        radix = constant(np.full((count, base), base), np.int64)
        digits = [compare(digit(every, radix), hlo.iota(wide, 1), "EQ") for digit in (hlo.divide, hlo.remainder)]
        return hlo.concatenate(digits, 1)

    digits = node(node.helper("one_hot", indices, (count, 2 * base), F32, build, base, column, order))
    if segments > _LARGEST_TABLE:
        high, low = (builders.narrow(digits, 1, start, start + base) for start in (0, base))
        pairs = builders.multiply(builders.reshape(high, (count, base, 1)), builders.reshape(low, (count, 1, base)))
        return builders.narrow(builders.reshape(pairs, (count, base * base)), 1, 0, segments)
    table = np.concatenate([np.eye(base)[:, digit] for digit in np.divmod(np.arange(segments), base)])
    return ops.Relu(builders.add(ops.Matmul(digits, builders.constant(table)), -1))
