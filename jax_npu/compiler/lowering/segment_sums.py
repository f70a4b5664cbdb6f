"""Adds rows up by segment, as a graph network sums its messages, in a product with a one-hot matrix."""

import math
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, combiner
from jax_npu.compiler.hlo.types import with_shape
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.lowering.rules import Operands

# The product grows with the square of the graph. Up to here it costs less than a second call and its copies.
_MOST_PRODUCTS = 2**30
_LEAST_WIDTH = 8  # Narrower rows, such as counts of neighbours, are as quickly summed on the host.


def segment_sum(op: Op, node: Operands) -> Node:
    """Lowers a scatter that adds whole rows. Like XLA, it drops those whose segment is out of range."""
    operand, ids, rows = op.inputs[:3]
    numbers = hlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    axes, is_listed = numbers.inserted_window_dims, len(numbers.update_window_dims) == len(rows.shape) - 1
    if len(axes) != 1 or numbers.scattered_dims_to_operand_dims != axes or not is_listed or not _adds(op):
        raise Unsupported("it combines values, other than by adding rows along one axis")
    order = [*axes, *(axis for axis in range(len(op.shape)) if axis not in axes)]
    (segments, *row), windows = (op.shape[axis] for axis in order), numbers.update_window_dims
    if [rows.shape[axis] for axis in windows] != row:
        raise Unsupported("it adds to parts of rows")
    width = math.prod(row)
    if width < _LEAST_WIDTH or segments * ids.size * max(width, 64) > _MOST_PRODUCTS:
        raise Unsupported("its rows are too many or too narrow to be summed by a matmul")
    listed = builders.transpose(
        node(rows), [*(axis for axis in range(len(rows.shape)) if axis not in windows), *windows]
    )
    sums = ops.Matmul(
        builders.swap_last_axes(_one_hot(ids, segments, node)), builders.reshape(listed, (ids.size, width))
    )
    return builders.add(builders.transpose(builders.reshape(sums, (segments, *row)), np.argsort(order)), node(operand))


def _adds(scatter: Op) -> bool:
    return (step := combiner(scatter)) is not None and step.name == "stablehlo.add"


def _one_hot(ids: Op, segments: int, node: Operands) -> Node:
    """The one-hot matrix of the ids. To copy less, the host sends each id as two one-hot digits in a large base."""
    if ids in node.known:
        return builders.constant(node.known[ids].reshape(-1, 1) == np.arange(segments))
    base = math.isqrt(segments - 1) + 1
    table = np.concatenate([np.eye(base)[:, digit] for digit in np.divmod(np.arange(segments), base)])

    def build(value: Any) -> ir.Value:
        wide = ir.RankedTensorType.get([ids.size, base], ir.IntegerType.get_signless(64))
        column = hlo.reshape(with_shape(wide, [ids.size]), hlo.convert(with_shape(wide, ids.shape), value))
        every = hlo.broadcast_in_dim(wide, column, [0])
        radix = hlo.constant(ir.Attribute.parse(f"dense<{base}> : {wide}"))
        equal = hlo.ComparisonDirectionAttr.get("EQ")
        digits = [hlo.compare(digit(every, radix), hlo.iota(wide, 1), equal) for digit in (hlo.divide, hlo.remainder)]
        return hlo.concatenate(digits, 1)

    digits = node(node.helper("one_hot", ids, (ids.size, 2 * base), F32, build, base))
    return ops.Relu(builders.add(ops.Matmul(digits, builders.constant(table)), -1))
