"""How much a dot or a convolution computes."""

import math
from typing import NamedTuple

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import F32


class DotAxes(NamedTuple):
    """The axes of one operand of a `dot_general`."""

    batch: list[int]
    inner: list[int]
    free: list[int]


def axes_of(dot: Op, side: int) -> DotAxes:
    numbers = hlo.DotDimensionNumbers(dot.attribute("dot_dimension_numbers"))
    batch, inner = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)[side], contracted_axes(dot)[side]
    return DotAxes(batch, inner, [axis for axis in range(len(dot.inputs[side].shape)) if axis not in batch + inner])


def picked_from(op: Op) -> Op | None:
    """The stack of experts, if the op is a dot `x[tiles, rows, inputs] @ stack[experts of the tiles]`."""
    is_picked = op.name == "dot_general" and op.inputs[1].picks_experts and axes_of(op, 0) == ([0], [2], [1])
    return op.inputs[1].inputs[0] if is_picked else None


def whole_operands(op: Op) -> tuple[Op, ...]:
    """The op's inputs, with the whole stack in place of the experts that a dot picks from it."""
    return (op.inputs[0], stack) if (stack := picked_from(op)) else op.inputs


def contracted_axes(dot: Op) -> list[list[int]]:
    """The axes that a `dot_general` sums over, in each of its two operands."""
    numbers = hlo.DotDimensionNumbers(dot.attribute("dot_dimension_numbers"))
    return [numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions]


def terms(dot: Op) -> int:
    """How many products a dot sums for each element of its result."""
    return math.prod(dot.inputs[0].shape[axis] for axis in contracted_axes(dot)[0])


def flops_of(op: Op) -> int:
    """The FLOPs of one run of a dot or a convolution. A multiply-add counts as two."""
    if op.name == "dot_general":
        return 2 * op.size * terms(op)
    kernel = op.inputs[1]
    features = kernel.shape[hlo.ConvDimensionNumbers(op.attribute("dimension_numbers")).kernel_output_feature_dimension]
    return 2 * op.size * kernel.size // max(1, features * math.prod(op.ints("lhs_dilation")))


def has_batch_axes(dot: Op) -> bool:
    numbers = dot.attribute("dot_dimension_numbers")
    return numbers is not None and bool(hlo.DotDimensionNumbers(numbers).lhs_batching_dimensions)


def asks_for_highest(dot: Op) -> bool:
    return "HIGHEST" in str(dot.attribute("precision_config")) and any(x.dtype == F32 for x in dot.inputs)
