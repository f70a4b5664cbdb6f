"""Turns `where(arange(n) == position, row, cache)` into a scatter, so that neither side passes over the whole cache."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import AxisMap
from jax_npu.compiler.hlo.program import Op, Program, viewed
from jax_npu.compiler.hlo.types import with_shape
from jax_npu.compiler.ir.types import BOOL, FLOATS, long_axes, with_length
from jax_npu.compiler.rewrites.editing import Editor, is_comparison


class _RowWrite(NamedTuple):
    position: Op
    axis: int
    batch: list[int]  # The batch axis, if each member has a position of its own.


def selects_to_scatters(program: Program) -> None:
    for block in program.blocks():
        ops = []
        for op in block.ops:
            if op.name == "select" and (write := _as_row_write(op)):
                editor = Editor(program, op)
                editor.add(partial(_scatter, op, write), op.inputs[2], write.position, op.inputs[1].inputs[0])
                ops += editor.finish_as(op)
            ops.append(op)
        block.ops = ops


def _as_row_write(select: Op) -> _RowWrite | None:
    condition, row, cache = select.inputs
    is_cache = viewed(cache, ("dynamic_slice", "reshape", "slice")).name == "argument" and cache.dtype in FLOATS
    if not is_cache or not cache.size or row.name != "broadcast_in_dim" or not row.inputs[0].shape:
        return None
    test, test_axes = _source(condition)
    if not is_comparison(test, "EQ") or test.inputs[0].dtype not in (np.int32, np.int64):
        return None
    for counter, position in (test.inputs, test.inputs[::-1]):
        (counter, counter_axes), (position, position_axes) = _source(counter), _source(position)
        if (
            (own := _counted_axis(counter)) is None
            or len(position_axes) > 1
            or counter_axes[own] in position_axes.values()
        ):
            continue
        if position.dtype == BOOL:
            continue
        axis = test_axes[counter_axes[own]]
        if all(row.inputs[0].shape[i] == 1 for i, to in enumerate(row.ints("broadcast_dimensions")) if to == axis):
            return _RowWrite(position, axis, [test_axes[member] for member in position_axes.values()])
    return None


def _source(op: Op) -> tuple[Op, AxisMap]:
    """The op that this one repeats or gives axes of length 1. It also looks through `one_hot(...) > 0`."""
    own = {axis: axis for axis in long_axes(op.shape)}
    match op.name, op.inputs:
        case "broadcast_in_dim", [x]:
            moved = dict(enumerate(op.ints("broadcast_dimensions")))
        case "reshape", [x] if [n for n in x.shape if n != 1] == [n for n in op.shape if n != 1]:
            moved = dict(zip(long_axes(x.shape), own, strict=True))
        case "convert", [x] if _source(x)[0].dtype == BOOL:
            moved = own
        case "compare", [x, y] if is_comparison(op, "NE", "GT"):
            zero = viewed(y).literal()
            if _source(x)[0].dtype != BOOL or zero is None or zero.any():
                return op, own
            moved = own
        case _:
            return op, own
    source, axes = _source(x)
    return source, {axis: moved[place] for axis, place in axes.items()}


def _counted_axis(op: Op) -> int | None:
    """The axis along which the op's value is 0, 1, 2 and so on, if that is all it is."""
    if op.name == "iota":
        axis = op.attribute("iota_dimension").value
        return axis if op.shape[axis] > 1 else None
    values, axes = op.literal(), long_axes(op.shape)
    return axes[0] if values is not None and len(axes) == 1 and (values.ravel() == np.arange(op.size)).all() else None


def _scatter(select: Op, write: _RowWrite, old: Any, at: Any, row: Any) -> ir.Value:
    """Writes the row into the old cache. Like `select`, it ignores a position out of range."""
    (_, repeated, cache), (position, axis, batch) = select.inputs, write
    indices = hlo.reshape(with_shape(at.type, [position.size] * len(batch) + [1]), at)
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
    scatter = hlo.ScatterOp([old.type], [old], indices, [update], numbers)
    scalar = with_shape(old.type, [])
    with ir.InsertionPoint(setter := scatter.update_computation.blocks.append(scalar, scalar)):
        hlo.return_([setter.arguments[1]])
    return scatter.result
