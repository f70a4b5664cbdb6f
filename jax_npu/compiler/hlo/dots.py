"""How much a dot or a convolution computes."""

import math

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import F32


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
