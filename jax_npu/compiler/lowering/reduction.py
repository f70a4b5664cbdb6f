"""Sums, maxima and minima, over whole axes and over windows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.program import Op, combines_by
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, FLOATS, HALF_MAX, without_repeats
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.rules import Operands, as_result, lowers

_REDUCERS = {"add": (ops.ReduceSum, 0), "maximum": (ops.ReduceMax, -np.inf), "minimum": (ops.ReduceMin, np.inf)}
# The comparisons that hold for any element of a row, and those that hold for all, if they hold for its maximum.
_TESTS = (
    {"NE": ops.NotEqual, "GT": ops.Greater, "GE": ops.GreaterEqual},
    {"EQ": ops.Equal, "LT": ops.Less, "LE": ops.LessEqual},
)
_LARGEST_PADDED_WINDOW = 15  # A larger window is a cumulative sum or the like, which takes quadratic time.


def _reducer(op: Op, node: Operands) -> type[ops.Reduction]:
    if combines_by(op) not in _REDUCERS:
        raise Unsupported("it is not a plain sum, maximum or minimum")
    kind, neutral = _REDUCERS[combines_by(op)]
    if node.scalar(op.inputs[1], "initial value") != neutral:
        raise Unsupported(f"its initial value is not {neutral}")
    return kind


@lowers("reduce")
def _reduce(op: Op, node: Operands) -> Node:
    if op.dtype == BOOL:
        return _test_of_peak(op, node)
    return _reduced(_reducer(op, node), node(op.inputs[0]), op)


def _test_of_peak(op: Op, node: Operands) -> Node:
    """Lowers `all(x == -inf)` or `any(x > -1e9)`, by which a softmax finds its empty rows, to a test of `max(x)`."""
    test, is_all = op.inputs[0], combines_by(op) == "and"
    if combines_by(op) in ("and", "or") and test.direction in _TESTS[is_all] and test.inputs[1] in node.known:
        bound = without_repeats(node.known[test.inputs[1]])
        is_mask = test.inputs[0].dtype in FLOATS and bound.size == 1 and bound.item() < -HALF_MAX
        is_ordered = test.direction not in ("EQ", "NE") or (is_mask and bound.item() == -np.inf)
        if is_mask and is_ordered and node.scalar(op.inputs[1], "initial value") == is_all:
            peak = _reduced(ops.ReduceMax, node(test.inputs[0]), op)
            return builders.elementwise(_TESTS[is_all][test.direction], peak, float(bound.item()))
    raise Unsupported("bool stays exact on the host")


def _reduced(kind: type[ops.Reduction], x: Node, op: Op) -> Node:
    if axes := tuple(sorted(axis for axis in op.ints("dimensions") if x.shape[axis] > 1)):
        x = builders.reduce_max(x, axes) if kind is ops.ReduceMax else kind(x, axes)
    return builders.reshape(x, op.shape)


class Pooling:
    """An op's windows as those of a pool over images: the axes that it pools come last, and are at least two."""

    def __init__(self, op: Op, pads: Sequence[tuple[int, int]]) -> None:
        window, strides = op.ints("window_dimensions"), op.ints("window_strides", [1] * len(pads))
        self.pooled = [axis for axis in range(len(pads)) if (window[axis], strides[axis], pads[axis]) != (1, 1, (0, 0))]
        self.others = [axis for axis in range(len(pads)) if axis not in self.pooled]
        self.order = self.others + self.pooled
        self.window, self.strides, self.pads = self._last(window, 1), self._last(strides, 1), self._last(pads, (0, 0))

    def as_image(self, x: Node) -> Node:
        lead = [x.shape[axis] for axis in self.others]
        shape = (math.prod(lead[:-1]), math.prod(lead[-1:]), *self._last(x.shape, 1))
        return builders.reshape(builders.transpose(x, self.order), shape)

    def _last(self, values: Sequence[Any], default: Any) -> tuple[Any, ...]:
        return (default,) * (2 - len(self.pooled)) + tuple(values[axis] for axis in self.pooled)


@lowers("reduce_window")
def _pool(op: Op, node: Operands) -> Node:
    kind, pool = _reducer(op, node), Pooling(op, padding_of(op, len(op.shape)))
    if set(op.ints("base_dilations") + op.ints("window_dilations")) - {1}:
        raise Unsupported("it is dilated")
    if len(pool.pooled) > (2 if kind is ops.ReduceSum else 3):  # Intel's compiler refuses more.
        raise Unsupported(f"it pools over {len(pool.pooled)} axes")
    sides = ((width, n) for widths, n in zip(pool.pads, pool.window, strict=True) for width in widths)
    if any(width and not 0 < width < n <= _LARGEST_PADDED_WINDOW for width, n in sides):
        raise Unsupported(f"it pads a window of over {_LARGEST_PADDED_WINDOW} steps, as a cumulative op does, or crops")

    image, windows = pool.as_image(node(op.inputs[0])), (pool.window, pool.strides, pool.pads)
    if kind is ops.ReduceSum:
        result = builders.multiply(ops.AveragePool(image, *windows), math.prod(pool.window))
    else:
        sign = 1 if kind is ops.ReduceMax else -1
        result = builders.multiply(ops.MaxPool(builders.multiply(image, sign), *windows), sign)
    return as_result(result, op, pool.order)
