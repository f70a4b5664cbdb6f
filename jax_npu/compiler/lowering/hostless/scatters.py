"""Any scatter, for an exported model. As in XLA, a write that is out of range is dropped, and the last write wins."""

import math
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.caches.writes import has_index_columns, is_plain_set, scatter_numbers, window_of
from jax_npu.compiler.hlo.program import Op, combines_by
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.builders import array_of, broadcast, concat, constant, elementwise, narrow, reshape
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.hostless_ops import IsNan, Scatter
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, I32
from jax_npu.compiler.lowering.hostless.integers import arithmetic, ordered, wrapped
from jax_npu.compiler.lowering.hostless.reductions import combination
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
from jax_npu.compiler.lowering.positions import known_starts, take
from jax_npu.compiler.lowering.rules import Operands

_REDUCTIONS: dict[str, Any] = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}
_OF_BOOLEANS = {"add": "maximum", "and": "minimum", "or": "maximum"}
_MOST_TERMS = 64  # A scatter may add in f16, term by term. A longer sum would lose too many digits so.
_LARGEST_MASK = 2**25


@lowers_without_host("scatter")
def _scatter(op: Op, node: Operands) -> Node | None:
    """Sees the operand as (outer, places, inner). Each window covers all of the outer and the inner axes."""
    if op.name != "scatter" or not has_index_columns(op):
        return None
    operand, _, update = op.inputs[:3]
    if not update.size:
        return node(operand)
    numbers, (lengths, _) = scatter_numbers(op), window_of(op)
    partial = [axis for axis, length in enumerate(lengths) if length < op.shape[axis]]
    first, stop = (partial[0], partial[-1] + 1) if partial else (0, 0)
    outer, places, inner = map(math.prod, (op.shape[:first], op.shape[first:stop], op.shape[stop:]))
    positions = _positions(op, first, stop, node)

    windows = numbers.update_window_dims
    leading = sum(axis not in numbers.inserted_window_dims + numbers.input_batching_dims for axis in range(first))
    order = [*windows[:leading], *(i for i in range(len(update.shape)) if i not in windows), *windows[leading:]]
    rows = reshape(builders.transpose(node(update), order), (outer, positions.size, inner))
    x, name = reshape(node(operand), (outer, places, inner)), "set" if is_plain_set(op) else combines_by(op)
    if name == "subtract":
        name, rows = "add", builders.multiply(rows, -1) if x.dtype == F32 else arithmetic("negate", op.dtype, rows)

    known = array_of(positions)
    terms = positions.size if known is None else np.bincount(known, minlength=places)[:places].max()
    if known is not None and (name == "set" or terms <= 1):
        result = _at_known_places(x, known, rows, name, op.dtype)
    elif name == "set":
        result = _set(x, positions, rows)
    elif name == "add" and x.dtype == F32 and terms > _MOST_TERMS:
        result = _long_sums(x, positions, rows)
    else:
        result = _combined(x, positions, rows, name, op.dtype)
    return reshape(result, op.shape)


def _positions(op: Op, first: int, stop: int, node: Operands) -> Node:
    """The place of each row of the update. One that is dropped gets the place after the last."""
    indices, numbers, (lengths, starts) = op.inputs[1], scatter_numbers(op), window_of(op)
    grid, spanned = indices.shape[:-1], range(first, stop)
    strides = {axis: math.prod(op.shape[axis + 1 : stop]) for axis in spanned}
    counts, members = np.indices(grid, sparse=True), np.zeros(grid, np.int64)
    for axis, place in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        members += counts[place] * strides.get(axis, 0)
    within = np.tensordot([*strides.values()], np.indices(lengths[first:stop]), 1)
    positions, checks = constant(members.reshape(-1, 1) + within.ravel(), I32), []
    for axis, (_, pick) in starts.items():
        if (known := known_starts(indices, node, pick)) is not None:
            start = constant(known.clip(-1, op.shape[axis]).reshape(-1, 1), I32)
        else:
            start = narrow(reshape(node(indices), (members.size, len(starts))), 1, pick.start, pick.start + 1)
        checks.append(integer.equal(integer.clamp(start, 0, op.shape[axis] - lengths[axis]), start))
        positions = integer.add(integer.multiply(start, strides.get(axis, 0)), positions)
    for is_inside in checks:
        positions = integer.select(is_inside, positions, math.prod(op.shape[first:stop]))
    return reshape(positions, (positions.size,))


def _at_known_places(x: Node, known: np.ndarray, rows: Node, name: str, dtype: np.dtype) -> Node:
    places = x.shape[1]
    if name != "set":
        rows = combination(name, dtype)(take(x, constant(known.clip(0, places - 1), I32), 1), rows)
    if known[-1] < places and (np.diff(known) == 1).all():
        return concat([narrow(x, 1, 0, int(known[0])), rows, narrow(x, 1, int(known[-1]) + 1, places)], 1)
    sources = np.arange(places + 1)
    np.maximum.at(sources, known, places + np.arange(known.size))
    return take(concat([x, rows], 1), constant(sources[:places], I32), 1)


def _with_spare(x: Node) -> Node:
    """Appends a place for the writes that are dropped."""
    return builders.pad(x, [(0, 0), (0, 1), (0, 0)])


def _set(x: Node, positions: Node, rows: Node) -> Node:
    places, count = x.shape[1], positions.size
    if count > 1:  # OpenVINO writes the rows in any order. So of the writes to one place, all but the last are dropped.
        turns, nothing = constant(np.arange(count)[None], I32), constant(np.zeros((1, places + 1)), I32)
        last = Scatter(nothing, reshape(positions, (1, count)), turns, "max")
        is_last = reshape(integer.equal(ops.Take(last, positions, 1), turns), (count,))
        positions = integer.select(is_last, positions, places)
    return narrow(ops.Update(_with_spare(x), positions, rows, 1), 1, 0, places)


def _long_sums(x: Node, positions: Node, rows: Node) -> Node:
    (outer, count, inner), places = rows.shape, x.shape[1]
    if rows.size * places > _LARGEST_MASK:
        raise Unsupported(f"it adds {count} rows into {places} places, which is too many for half precision")
    hits = integer.equal(reshape(positions, (1, 1, 1, count)), constant(np.arange(places).reshape(1, -1, 1, 1), I32))
    terms = reshape(builders.swap_last_axes(rows), (outer, 1, inner, count))
    return builders.add(reshape(ops.ReduceSum(elementwise(ops.Select, hits, terms, 0), (3,)), x.shape), x)


def _combined(x: Node, positions: Node, rows: Node, name: str, dtype: np.dtype) -> Node:
    if not (reduction := _REDUCTIONS.get(_OF_BOOLEANS.get(name, name) if dtype == BOOL else name)):
        raise Unsupported("it combines values by something other than a sum, a product, a maximum or a minimum")
    each = broadcast(reshape(positions, (1, positions.size, 1)), rows.shape)

    def scattered(old: Node, new: Node, reduction: Any) -> Node:
        return narrow(Scatter(_with_spare(old), each, new, reduction), 1, 0, x.shape[1])

    if dtype == BOOL:
        return elementwise(ops.Less, 0, scattered(ops.ToFloat(x), ops.ToFloat(rows), reduction))
    if reduction in ("prod", "sum"):
        return scattered(x, rows, reduction) if x.dtype == F32 else wrapped(scattered(x, rows, reduction), dtype)
    result = ordered(scattered(ordered(x, dtype), ordered(rows, dtype), reduction), dtype)
    if x.dtype != F32:
        return result
    has_nan = elementwise(ops.Less, 0, scattered(ops.ToFloat(IsNan(x)), ops.ToFloat(IsNan(rows)), "max"))
    return elementwise(ops.Select, has_nan, np.nan, result)
