"""Turns `where(arange(n) == position, row, cache)` into a scatter, so that neither side passes over the whole cache."""

from functools import partial
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import AxisMap, moved_axes, own_axes
from jax_npu.compiler.hlo.caches.writes import can_be_cache, set_by_scatter
from jax_npu.compiler.hlo.groups import RUNS
from jax_npu.compiler.hlo.program import Op, Program, viewed
from jax_npu.compiler.hlo.types import with_shape
from jax_npu.compiler.ir.types import BOOL, long_axes, with_length
from jax_npu.compiler.rewrites.editing import Editor, is_zero, replace_ops


def selects_to_scatters(program: Program) -> None:
    replace_ops(program, lambda op: _as_scatter(program, op) if op.name == "select" else None)


def _as_scatter(program: Program, select: Op) -> list[Op] | None:
    condition, row, cache = select.inputs
    is_cache = viewed(cache, RUNS).name == "argument" and can_be_cache(cache)
    if not is_cache or row.name != "broadcast_in_dim" or not row.inputs[0].shape:
        return None
    test, test_axes = _source(condition)
    if test.direction != "EQ" or test.inputs[0].dtype not in (np.int32, np.int64):
        return None
    for counter, position in (test.inputs, test.inputs[::-1]):
        (counter, counter_axes), (position, position_axes) = _source(counter), _source(position)
        own, members = _counted_axis(counter), position_axes.values()
        if own is None or position.dtype == BOOL or len(members) > 1 or counter_axes[own] in members:
            continue
        axis = test_axes[counter_axes[own]]
        if all(row.inputs[0].shape[i] == 1 for i, to in enumerate(row.ints("broadcast_dimensions")) if to == axis):
            editor = Editor(program, select)
            editor.add(partial(_scatter, select, axis, [test_axes[i] for i in members]), cache, position, row.inputs[0])
            return editor.finish_as(select)
    return None


def _source(op: Op) -> tuple[Op, AxisMap]:
    """The op behind any broadcasts, reshapes like `x[:, None]`, and `one_hot(...) > 0`, and where its axes went."""
    if op.name in ("broadcast_in_dim", "reshape") and (moved := moved_axes(op)) is not None:
        source, axes = _source(op.inputs[0])
        return source, {axis: moved[place] for axis, place in axes.items()}
    keeps_truth = op.name == "convert" or (op.direction in ("NE", "GT") and is_zero(viewed(op.inputs[1])))
    return found if keeps_truth and (found := _source(op.inputs[0]))[0].dtype == BOOL else (op, own_axes(op))


def _counted_axis(op: Op) -> int | None:
    """The axis along which the op's value is 0, 1, 2 and so on, if that is all it is."""
    if op.name == "iota":
        axis = op.attribute("iota_dimension").value
        return axis if op.shape[axis] > 1 else None
    values, axes = op.literal(), long_axes(op.shape)
    return axes[0] if values is not None and len(axes) == 1 and (values.ravel() == np.arange(op.size)).all() else None


def _scatter(select: Op, axis: int, batch: list[int], old: Any, at: Any, row: Any) -> ir.Value:
    """Writes the row into the old cache. Like `select`, it ignores a position out of range.

    `batch` has the batch axis, if each of its members has a position of its own.
    """
    _, repeated, cache = select.inputs
    indices = hlo.reshape(with_shape(at.type, [*(cache.shape[i] for i in batch), 1]), at)
    one_row = with_shape(old.type, with_length(cache.shape, axis, 1))
    update = hlo.broadcast_in_dim(one_row, row, list(repeated.ints("broadcast_dimensions")))
    numbers = hlo.ScatterDimensionNumbers.get(
        update_window_dims=[each for each in range(len(cache.shape)) if each not in batch],
        inserted_window_dims=[],
        input_batching_dims=batch,
        scatter_indices_batching_dims=[0] * len(batch),
        scattered_dims_to_operand_dims=[axis],
        index_vector_dim=len(batch),
    )
    return set_by_scatter(old, indices, update, numbers)
