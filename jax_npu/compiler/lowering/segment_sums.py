"""Adds rows up by segment, as a graph network sums its messages, in a product with a one-hot matrix."""

import math
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, combines_by
from jax_npu.compiler.hlo.types import compare, constant, tensor_type, with_shape
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.lowering.rules import Operands, as_result

# The product grows with the square of the graph. Up to here it costs less than a second call and its copies.
_MOST_PRODUCTS = 2**30
_LEAST_WIDTH = 8  # Narrower rows, such as counts of neighbours, are as quickly summed on the host.


def segment_sum(op: Op, node: Operands) -> Node:
    """Lowers a scatter that adds whole rows. Like XLA, it drops those whose segment is out of range."""
    operand, ids, rows = op.inputs[:3]
    numbers = hlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    axes, is_listed = numbers.inserted_window_dims, len(numbers.update_window_dims) == len(rows.shape) - 1
    if len(axes) != 1 or numbers.scattered_dims_to_operand_dims != axes or not is_listed or combines_by(op) != "add":
        raise Unsupported("it is a scatter that neither sets values nor adds whole rows")
    order = [*axes, *(axis for axis in range(len(op.shape)) if axis not in axes)]
    (segments, *row), windows = (op.shape[axis] for axis in order), numbers.update_window_dims
    if [rows.shape[axis] for axis in windows] != row:
        raise Unsupported("it adds to parts of rows")
    width = math.prod(row)
    if width < _LEAST_WIDTH or segments * ids.size * max(width, 64) > _MOST_PRODUCTS:
        raise Unsupported("its rows are too many or too narrow to be summed by a matmul")
    listed = builders.transpose(node(rows), sorted(range(len(rows.shape)), key=lambda axis: axis in windows))
    one_hot = builders.swap_last_axes(_one_hot(ids, segments, node))
    sums = ops.Matmul(one_hot, builders.reshape(listed, (ids.size, width)))
    return builders.add(as_result(sums, op, order), node(operand))


def _one_hot(ids: Op, segments: int, node: Operands) -> Node:
    """The one-hot matrix of the ids. To copy less, the host sends `id // base` and `id % base`, each one-hot."""
    if ids in node.known:
        return builders.constant(node.known[ids].reshape(-1, 1) == np.arange(segments))
    base = math.isqrt(segments - 1) + 1
    table = np.concatenate([np.eye(base)[:, digit] for digit in np.divmod(np.arange(segments), base)])

    def build(value: Any) -> ir.Value:
        wide = tensor_type([ids.size, base], np.int64)
        column = hlo.reshape(with_shape(wide, [ids.size]), hlo.convert(with_shape(wide, ids.shape), value))
        every = hlo.broadcast_in_dim(wide, column, [0])
        radix = constant(np.full((ids.size, base), base), np.int64)
        digits = [compare(digit(every, radix), hlo.iota(wide, 1), "EQ") for digit in (hlo.divide, hlo.remainder)]
        return hlo.concatenate(digits, 1)

    digits = node(node.helper("one_hot", ids, (ids.size, 2 * base), F32, build, base))
    return ops.Relu(builders.add(ops.Matmul(digits, builders.constant(table)), -1))
