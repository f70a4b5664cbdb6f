"""Reads and builds the ops that write into an array: `dynamic_update_slice` and `scatter`."""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import with_shape
from jax_npu.compiler.ir.types import FLOATS, Shape

Start = tuple[Op, slice]  # An op, and which of its elements say where a window starts.


def can_be_cache(op: Op) -> bool:
    """Whether the device can hold the value and replace rows of it: it has floats, or 8-bit integers."""
    return bool(op.size) and op.dtype is not None and (op.dtype in FLOATS or op.dtype.name in ("int8", "uint8"))


def update_of(write: Op) -> Op:
    """The new values that a `scatter` or a `dynamic_update_slice` writes into its first input."""
    return write.inputs[2 if write.name == "scatter" else 1]


def is_plain_set(write: Op) -> bool:
    """Whether the write replaces values, unlike `x.at[i].add(y)`."""
    if write.name != "scatter":
        return True
    block = write.operation.regions[0].blocks[0]
    return len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]


def scatter_numbers(scatter: Op) -> Any:
    return hlo.ScatterDimensionNumbers(scatter.attribute("scatter_dimension_numbers"))


def window_of(write: Op) -> tuple[Shape, dict[int, Start]]:
    """The lengths of a window that the op writes, and where windows start along the axes that have an index."""
    if write.name == "dynamic_update_slice":
        return write.inputs[1].shape, starts_of(write.inputs[2:])
    _, indices, update = write.inputs[:3]
    numbers = scatter_numbers(write)
    spans = iter(update.shape[axis] for axis in numbers.update_window_dims)
    single = numbers.inserted_window_dims + numbers.input_batching_dims
    lengths = tuple(1 if axis in single else next(spans) for axis in range(len(write.shape)))
    axes = numbers.scattered_dims_to_operand_dims
    return lengths, {axis: (indices, slice(column, None, len(axes))) for column, axis in enumerate(axes)}


def has_index_columns(write: Op) -> bool:
    """Whether `window_of` can read the write: a scatter's indices must have one column for each indexed axis."""
    return write.name != "scatter" or scatter_numbers(write).index_vector_dim == len(write.inputs[1].shape) - 1


def starts_of(indices: Sequence[Op]) -> dict[int, Start]:
    return {axis: (x, slice(None)) for axis, x in enumerate(indices)}


def set_by_scatter(old: Any, indices: Any, update: Any, numbers: Any) -> ir.Value:
    scatter = hlo.ScatterOp([old.type], [old], indices, [update], numbers)
    scalar = with_shape(old.type, [])
    with ir.InsertionPoint(setter := scatter.update_computation.blocks.append(scalar, scalar)):
        hlo.return_([setter.arguments[1]])
    return scatter.result
