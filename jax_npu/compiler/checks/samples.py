"""Finds the axis that counts the samples of a region's result, so that each sample can be compared by itself.

The first long axis of each input may be a batch, so it is followed through the ops. It stops counting once a dot has
summed over it, as attention sums over tokens and the gradient of a weight sums over the batch.
"""

import math
from collections.abc import Sequence

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import walk


def sample_axes(inputs: Sequence[Op], results: Sequence[Op]) -> list[int | None]:
    """The sample axis of each result, or None where the whole result is one sample."""
    # Sets of inputs are bit masks, since a model has hundreds of inputs and thousands of ops.
    numbers = {op: 1 << number for number, op in enumerate(inputs)}
    along: dict[Op, list[int]] = {}  # For each axis of an op, the inputs whose first axis it is.
    summed: dict[Op, int] = {}  # The inputs whose first axis a dot before the op has summed over.
    for op in walk(results, lambda op: () if op in numbers else op.inputs):
        along[op], summed[op] = [0] * len(op.shape), 0
        if op in numbers:
            if (first := _first_long(op.shape[:-1])) is not None:
                along[op][first] = numbers[op]
            continue
        for position, x in enumerate(op.inputs):
            summed[op] |= summed[x]
            for axis, batches in enumerate(along[x]):
                if batches and (new := _axis_in_result(op, position, axis)) is not None:
                    along[op][new] |= batches
                elif op.name in ("convolution", "dot_general"):
                    summed[op] |= batches

    def axis_of(op: Op) -> int | None:
        axes = (axis for axis, batches in enumerate(along[op]) if batches and not batches & summed[op])
        return next((axis for axis in axes if axis < len(op.shape) - 1 or len(op.shape) == 1), None)

    return [axis_of(op) for op in results]


def _first_long(shape: Sequence[int]) -> int | None:
    return next((axis for axis, length in enumerate(shape) if length > 1), None)


def _axis_in_result(op: Op, position: int, axis: int) -> int | None:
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


def _axis_in_product(dot: Op, position: int, axis: int) -> int | None:
    numbers = hlo.DotDimensionNumbers(dot.attribute("dot_dimension_numbers"))
    batch = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)
    paired = (batch[0] + numbers.lhs_contracting_dimensions, batch[1] + numbers.rhs_contracting_dimensions)
    free = [(side, i) for side, x in enumerate(dot.inputs) for i in range(len(x.shape)) if i not in paired[side]]
    order = [*((position, i) for i in batch[position]), *free]
    return order.index((position, axis)) if (position, axis) in order else None
