"""The reductions that the plugin leaves to the host, for an exported model: `any`, `prod`, `cumsum` and the like."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from jax_npu.compiler.hlo.dots import axes_of
from jax_npu.compiler.hlo.program import Op, combines_by
from jax_npu.compiler.ir import builders, ops, ordering
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.builders import elementwise, narrow, reshape
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.hostless_ops import CumSum
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ordering import along
from jax_npu.compiler.ir.types import BOOL, FLOATS, long_axes
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.hostless.integers import arithmetic, ordered, wrapped
from jax_npu.compiler.lowering.hostless.movement import filled, spread
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
from jax_npu.compiler.lowering.rules import Operands

Combine = Callable[[Node, Node], Node]

_OF_FLOATS = {"add": ops.Add, "maximum": ops.Maximum, "minimum": ops.Minimum, "multiply": ops.Multiply}
_OF_BOOLEANS = {"and": ops.LogicalAnd, "or": ops.LogicalOr, "xor": ops.LogicalXor}
_REDUCTIONS = {"add": ops.ReduceSum, "maximum": ops.ReduceMax, "minimum": ops.ReduceMin}
_NEUTRAL = {"add": 0, "multiply": 1, "or": 0, "xor": 0}
_MOST_PRODUCTS = 2**22  # A dot of integers holds all its products at once.


def combination(name: str, dtype: np.dtype) -> Combine:
    """The op by which a reduction or a scatter combines two values of this type."""
    if dtype in FLOATS and name in _OF_FLOATS:
        return partial(elementwise, _OF_FLOATS[name])
    if dtype == BOOL and name in _OF_BOOLEANS:
        return partial(elementwise, _OF_BOOLEANS[name])
    if (dtype == BOOL or "int" in dtype.name) and name in _OF_FLOATS | _OF_BOOLEANS:
        return partial(arithmetic, name, dtype)
    raise Unsupported(f"it combines {dtype} by something other than a sum, a product, a maximum or a minimum")


@lowers_without_host("reduce")
def _reduce(op: Op, node: Operands) -> Node | None:
    if op.name != "reduce":
        return None
    name, (x, initial) = combines_by(op), map(node, op.inputs[:2])
    combine = combination(name, op.dtype)
    if not x.size:
        return spread(initial, op.shape)
    if axes := tuple(sorted(axis for axis in op.ints("dimensions") if x.shape[axis] > 1)):
        x = _reduced(x, axes, name, op.dtype)
    if initial.scalar != (1 if name == "and" and op.dtype == BOOL else _NEUTRAL.get(name, math.nan)):
        x = combine(x, builders.with_rank(initial, x.rank))
    return reshape(x, op.shape)


def _reduced(x: Node, axes: tuple[int, ...], name: str, dtype: np.dtype) -> Node:
    if dtype == BOOL and name in ("and", "or"):
        reduction = ops.ReduceMax if name == "or" else ops.ReduceMin
        return elementwise(ops.Greater, reduction(elementwise(ops.ToFloat, x), axes), 0)
    if dtype in FLOATS and name in _REDUCTIONS:
        return _REDUCTIONS[name](x, axes)
    if dtype != BOOL and name == "add":  # OpenVINO's own sum rounds integers to f32.
        return wrapped(along(axes, lambda rows: narrow(CumSum(rows), 1, rows.shape[1] - 1, rows.shape[1]), x), dtype)
    if name in ("maximum", "minimum"):
        return ordered(ordering.extreme(ordered(x, dtype), axes, is_least=name == "minimum"), dtype)
    return along(axes, partial(_by_halves, combine=combination(name, dtype)), x)


def _by_halves(rows: Node, combine: Combine) -> Node:
    if not (half := (length := rows.shape[1]) // 2):
        return rows
    pairs = _by_halves(combine(narrow(rows, 1, 0, half), narrow(rows, 1, half, 2 * half)), combine)
    return combine(pairs, narrow(rows, 1, length - 1, length)) if length % 2 else pairs


@lowers_without_host("reduce_window")
def _reduce_windows(op: Op, node: Operands) -> Node | None:
    if op.name != "reduce_window" or set(op.ints("base_dilations")) - {1}:
        return None
    name, (x, initial), window = combines_by(op), map(node, op.inputs[:2]), op.ints("window_dimensions")
    combine, pads = combination(name, op.dtype), padding_of(op, x.rank)
    strides, gaps = (op.ints(key, [1] * x.rank) for key in ("window_strides", "window_dilations"))
    if name in _NEUTRAL and initial.scalar != _NEUTRAL[name]:  # XLA does not say how often such a value counts.
        raise Unsupported(f"its initial value is not {_NEUTRAL[name]}")

    axes = long_axes(window)
    if op.is_integer and name == "add" and len(axes) == 1 and np.count_nonzero(pads) == 1 and x.shape == op.shape:
        (axis,) = axes
        if max(*strides, *gaps) == 1 and window[axis] == x.shape[axis]:  # It is a cumulative sum.
            flipped = axes if pads[axis][1] else []
            return wrapped(builders.reverse(along(axes, CumSum, builders.reverse(x, flipped)), flipped), op.dtype)

    x = filled(lambda y, value: builders.pad(y, pads, value), x, initial) if np.any(pads) else x
    for axis in range(x.rank):
        x = _sliding(x, axis, window[axis], gaps[axis], combine)
        x = narrow(x, axis, 0, x.shape[axis], strides[axis])
    return x if name in _NEUTRAL else combine(x, builders.with_rank(initial, x.rank))


def _sliding(x: Node, axis: int, window: int, gap: int, combine: Combine) -> Node:
    """Reduces each window along the axis, in log2(window) steps: two windows of n elements make one of 2n."""
    count, pieces, start = x.shape[axis] - (window - 1) * gap, [], 0
    for bit in range(window.bit_length()):
        if bit:
            shift = gap << bit - 1
            x = combine(narrow(x, axis, 0, x.shape[axis] - shift), narrow(x, axis, shift, x.shape[axis]))
        if window >> bit & 1:
            pieces.append(narrow(x, axis, start, start + count))
            start += gap << bit
    return reduce(combine, pieces)


@lowers_without_host("dot_general")
def _dot(op: Op, node: Operands) -> Node | None:
    """Lowers a dot of integers or booleans to products and sums, since the NPU's matmul would round them to f16."""
    if not op.inputs[0].size:
        return builders.constant(np.broadcast_to(0, op.shape), node(op).dtype)
    if not all(x.is_integer or x.dtype == BOOL for x in (op, *op.inputs)):
        return None

    def as_rows(side: int) -> Node:
        x, (batch, inner, free) = node(op.inputs[side]), axes_of(op, side)
        moved = builders.transpose(integer.as_integers(x), batch + free + inner)
        return reshape(moved, [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, inner)])

    x, y = as_rows(0), as_rows(1)
    (batch, rows, terms), columns = x.shape, y.shape[1]
    if op.size * terms > _MOST_PRODUCTS:
        raise Unsupported(f"it is a dot of {op.inputs[0].dtype} with too many products for an exact form")
    products = integer.multiply(reshape(x, (batch, rows, 1, terms)), reshape(y, (batch, 1, columns, terms)))
    total = reshape(_reduced(products, (3,), "add", op.dtype if op.is_integer else products.dtype), op.shape)
    return total if op.is_integer else integer.greater(total, 0)
