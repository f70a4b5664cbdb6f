"""Short ways to write the StableHLO that rearranges experts, rows and their numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import AxisMap, moved_axes, own_axes
from jax_npu.compiler.hlo.groups import VIEWS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import constant, with_shape
from jax_npu.compiler.ir.types import I32, Shape
from jax_npu.compiler.rewrites.editing import Editor


class Spread(NamedTuple):
    """A value of this shape that only repeats `source`, whose long axes lie at `places`."""

    source: Op
    places: AxisMap
    shape: Shape

    @staticmethod
    def of(op: Op) -> "Spread":
        return Spread(op, own_axes(op), op.shape)

    def deeper(self, source: Op) -> "Spread":
        """The same value, from under the views of `source`, which stands where the present source does."""
        places = self.places
        while source.name in VIEWS and (moved := moved_axes(source)) is not None:
            source, places = source.inputs[0], {old: places[new] for old, new in moved.items()}
        return Spread(source, places, self.shape)

    def merged(self, editor: Editor, *groups: Sequence[int]) -> Op:
        """The value with one axis for each group of its axes. It must not vary along an axis that is in no group."""
        order = [axis for group in groups for axis in group if self.shape[axis] > 1]
        targets = [order.index(self.places[axis]) for axis in sorted(self.places)]
        x = reshaped(editor, self.source, [n for n in self.source.shape if n > 1])
        x = x if targets == sorted(targets) else editor.transpose(x, np.argsort(targets).tolist())
        if len(targets) < len(order):
            x = editor.add(lambda value: repeated(value, [self.shape[axis] for axis in order], sorted(targets)), x)
        return reshaped(editor, x, [math.prod(self.shape[axis] for axis in group) for group in groups])


def spread(op: Op) -> Spread:
    return Spread.of(op).deeper(op)


def reshaped(editor: Editor, x: Op, shape: Sequence[int]) -> Op:
    return x if x.shape == tuple(shape) else editor.reshape(x, shape)


def repeated(x: Any, shape: Sequence[int], axes: Sequence[int] = ()) -> Any:
    return hlo.broadcast_in_dim(with_shape(x.type, shape), x, list(axes))


def like(x: Any, number: float) -> Any:
    """The number, in the type and the shape of x."""
    scalar = constant(number, I32) if isinstance(number, int) else constant(number)
    return repeated(hlo.convert(with_shape(x.type, ()), scalar), x.type.shape)


def _zero(x: Any) -> ir.Value:
    return hlo.convert(with_shape(x.type, ()), constant(0, I32))


def _adding(op: Any) -> Any:
    """Gives a reduction or a scatter the body that adds, and returns its result."""
    scalar = with_shape(op.result.type, ())
    with ir.InsertionPoint(body := op.regions[0].blocks.append(scalar, scalar)):
        hlo.return_([hlo.add(*body.arguments)])
    return op.result


def summed(x: Any, axis: int) -> Any:
    kept = with_shape(x.type, [n for i, n in enumerate(x.type.shape) if i != axis])
    return _adding(hlo.ReduceOp([kept], [x], [_zero(x)], [axis]))


def running_sums(x: Any) -> Any:
    """`cumsum` along the first axis."""
    length, *rest = x.type.shape
    padding: Any = np.array([(length - 1, 0), *[(0, 0)] * len(rest)], np.int64)
    window = [length, *[1] * len(rest)]
    return _adding(hlo.ReduceWindowOp([x.type], [x], [_zero(x)], window, padding=ir.DenseElementsAttr.get(padding)))


def taken(x: Any, positions: Any) -> Any:
    """`x[positions]`, for a vector of positions, which are clamped."""
    numbers = hlo.GatherDimensionNumbers.get(list(range(1, x.type.rank)), [0], [], [], [0], 1)
    column = hlo.reshape(with_shape(positions.type, [*positions.type.shape, 1]), positions)
    return hlo.gather(x, column, numbers, [1, *x.type.shape[1:]])


def segment_sums(x: Any, positions: Any, count: int) -> Any:
    """`zeros(count, ...).at[positions].add(x)`, which drops what is out of range."""
    numbers = hlo.ScatterDimensionNumbers.get(list(range(1, x.type.rank)), [0], [], [], [0], 1)
    column = hlo.reshape(with_shape(positions.type, [*positions.type.shape, 1]), positions)
    zeros = repeated(_zero(x), [count, *x.type.shape[1:]])
    return _adding(hlo.ScatterOp([zeros.type], [zeros], column, [x], numbers))
