"""Sums, maxima and minima, over whole axes and over windows."""

import math

import numpy as np

from jax_npu.compiler.hlo.program import Op, combiner
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.rules import Operands, lowers, require_floats

_REDUCERS = {
    "stablehlo.add": (ops.ReduceSum, 0),
    "stablehlo.maximum": (ops.ReduceMax, -np.inf),
    "stablehlo.minimum": (ops.ReduceMin, np.inf),
}
_LARGEST_PADDED_WINDOW = 15  # A larger window is a cumulative sum or the like, which takes quadratic time.


def _reducer(op: Op, node: Operands) -> type[ops.Reduction]:
    require_floats(op)
    if (step := combiner(op)) is None or step.name not in _REDUCERS:
        raise Unsupported("it is not a plain sum, maximum or minimum")
    kind, neutral = _REDUCERS[step.name]
    if node.scalar(op.inputs[1], "initial value") != neutral:
        raise Unsupported("its initial value is not neutral")
    return kind


@lowers("reduce")
def _reduce(op: Op, node: Operands) -> Node:
    kind, x = _reducer(op, node), node(op.inputs[0])
    if axes := tuple(sorted(axis for axis in op.ints("dimensions") if x.shape[axis] > 1)):
        x = builders.reduce_max(x, axes) if kind is ops.ReduceMax else kind(x, axes)
    return builders.reshape(x, op.shape)


@lowers("reduce_window")
def _pool(op: Op, node: Operands) -> Node:
    kind, x = _reducer(op, node), node(op.inputs[0])
    window, strides = op.ints("window_dimensions"), op.ints("window_strides", [1] * x.rank)
    pads = padding_of(op, x.rank)
    if set(op.ints("base_dilations") + op.ints("window_dilations")) - {1}:
        raise Unsupported("it is dilated")
    pooled = [axis for axis in range(x.rank) if (window[axis], strides[axis], pads[axis]) != (1, 1, (0, 0))]
    if len(pooled) > (2 if kind is ops.ReduceSum else 3):  # Intel's compiler refuses more.
        raise Unsupported(f"it pools over {len(pooled)} axes")
    if any(p and not 0 < p < window[axis] <= _LARGEST_PADDED_WINDOW for axis in pooled for p in pads[axis]):
        raise Unsupported(f"it pads a window of over {_LARGEST_PADDED_WINDOW} steps, as a cumulative op does, or crops")

    others = [axis for axis in range(x.rank) if axis not in pooled]
    lead = [x.shape[axis] for axis in others]
    unit = [1] * (2 - len(pooled))

    image_shape = (math.prod(lead[:-1]), math.prod(lead[-1:]), *unit, *(x.shape[axis] for axis in pooled))
    image = builders.reshape(builders.transpose(x, others + pooled), image_shape)
    window, strides = ((*unit, *(lengths[axis] for axis in pooled)) for lengths in (window, strides))
    padding = (*[(0, 0)] * len(unit), *(pads[axis] for axis in pooled))
    if kind is ops.ReduceSum:
        result = builders.multiply(ops.AveragePool(image, window, strides, padding), math.prod(window))
    else:
        sign = 1 if kind is ops.ReduceMax else -1
        result = builders.multiply(ops.MaxPool(builders.multiply(image, sign), window, strides, padding), sign)
    return builders.transpose(
        builders.reshape(result, [op.shape[i] for i in others + pooled]), np.argsort(others + pooled)
    )
