"""Follows an axis from an operand to the op's result."""

import math
from typing import Any

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import long_axes

AxisMap = dict[int, int]  # For each axis of an op that is longer than 1, where it lies in another op.


def axis_in_result(op: Op, position: int, axis: int) -> int | None:
    """Where an axis of the operand at `position` is in the op's result, if anywhere."""
    shape = op.inputs[position].shape
    match op.name:
        case "broadcast_in_dim":
            return op.ints("broadcast_dimensions")[axis]
        case "transpose":
            return op.ints("permutation").index(axis)
        case "reshape":  # The axis maps to the first new axis that holds a part of it.
            return next(
                (i for i in range(len(op.shape)) if math.prod(op.shape[: i + 1]) > math.prod(shape[:axis])), None
            )
        case "reduce":
            reduced = op.ints("dimensions")
            return None if axis in reduced else axis - sum(other < axis for other in reduced)
        case "convolution":
            layout = hlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
            return layout.output_batch_dimension if (position, axis) == (0, layout.input_batch_dimension) else None
        case "dot_general":
            return _axis_in_product(op, position, axis)
    return axis if len(shape) == len(op.shape) else None


def own_axes(op: Op) -> AxisMap:
    return {axis: axis for axis in long_axes(op.shape)}


def moved_axes(view: Op) -> AxisMap | None:
    """Where a view has the long axes of its input, or None if it splits or merges some."""
    (x,) = view.inputs
    moved: Any = {axis: axis_in_result(view, 0, axis) for axis in long_axes(x.shape)}
    return moved if all(view.shape[new] == x.shape[old] for old, new in moved.items()) else None


def _axis_in_product(dot: Op, position: int, axis: int) -> int | None:
    numbers = hlo.DotDimensionNumbers(dot.attribute("dot_dimension_numbers"))
    batch = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)
    paired = (batch[0] + numbers.lhs_contracting_dimensions, batch[1] + numbers.rhs_contracting_dimensions)
    free = [(side, i) for side, x in enumerate(dot.inputs) for i in range(len(x.shape)) if i not in paired[side]]
    order = [*((position, i) for i in batch[position]), *free]
    return order.index((position, axis)) if (position, axis) in order else None
