"""Finds the axis that counts the samples of a region's result, so that each sample can be compared by itself.

The first long axis of each input may be a batch, so it is followed through the ops. It stops counting once a dot has
summed over it, as attention sums over tokens and the gradient of a weight sums over the batch.
"""

from collections.abc import Sequence

from jax_npu.compiler.hlo.axes import axis_in_result
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir.types import long_axes


def sample_axes(inputs: Sequence[Op], results: Sequence[Op]) -> list[int | None]:
    """The sample axis of each result, or None where the whole result is one sample."""
    # Sets of inputs are bit masks, since a model has hundreds of inputs and thousands of ops.
    numbers = {op: 1 << number for number, op in enumerate(inputs)}
    along: dict[Op, list[int]] = {}  # For each axis of an op, the inputs whose first axis it is.
    summed: dict[Op, int] = {}  # The inputs whose first axis a dot before the op has summed over.
    for op in upstream(results, numbers.__contains__):
        along[op], summed[op] = [0] * len(op.shape), 0
        if op in numbers:
            for first in long_axes(op.shape[:-1])[:1]:
                along[op][first] = numbers[op]
            continue
        for position, x in enumerate(op.inputs):
            summed[op] |= summed[x]
            for axis, batches in enumerate(along[x]):
                if batches and op.dtype and (new := axis_in_result(op, position, axis)) is not None:
                    along[op][new] |= batches
                elif op.is_dot:
                    summed[op] |= batches

    def axis_of(op: Op) -> int | None:
        axes = (axis for axis, batches in enumerate(along[op]) if batches and not batches & summed[op])
        return next((axis for axis in axes if axis < len(op.shape) - 1 or len(op.shape) == 1), None)

    return [axis_of(op) for op in results]
