"""Sums, maxima and minima, over whole axes and over windows."""

import math

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, Unsupported
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.rules import Operands, lowers, require_floats
from jax_npu.compiler.program import Op

_REDUCERS = {"stablehlo.add": ("sum", 0), "stablehlo.maximum": ("max", -np.inf), "stablehlo.minimum": ("min", np.inf)}
_LARGEST_PADDED_WINDOW = 15  # Beyond this it is a cumulative sum or the like, which pooling does in quadratic time.


def _reducer(op: Op, node: Operands) -> str:
    require_floats(op)
    block = op.operation.regions[0].blocks[0]
    first, *rest = (view.operation for view in block)
    plain = len(rest) == 1 and set(first.operands) == set(block.arguments) and rest[0].operands[0] == first.results[0]
    if not plain or first.name not in _REDUCERS:
        raise Unsupported("it is not a plain sum, maximum or minimum")
    kind, neutral = _REDUCERS[first.name]
    if node.scalar(op.inputs[1], "initial value") != neutral:
        raise Unsupported("its initial value is not neutral")
    return kind


@lowers("reduce")
def _reduce(op: Op, node: Operands) -> Node:
    kind, x = _reducer(op, node), node(op.inputs[0])
    axes = [axis for axis in op.ints("dimensions") if x.shape[axis] > 1]
    return nodes.reshape(nodes.along(f"reduce_{kind}", x, axes) if axes else x, op.shape)


@lowers("reduce_window")
def _pool(op: Op, node: Operands) -> Node:
    kind, x = _reducer(op, node), node(op.inputs[0])
    window, strides = op.ints("window_dimensions"), op.ints("window_strides", [1] * x.rank)
    pads = padding_of(op, x.rank)
    if set(op.ints("base_dilations") + op.ints("window_dilations")) - {1}:
        raise Unsupported("it is dilated")
    pooled = [axis for axis in range(x.rank) if (window[axis], strides[axis], pads[axis]) != (1, 1, (0, 0))]
    if len(pooled) > (2 if kind == "sum" else 3):  # Intel's compiler refuses more.
        raise Unsupported(f"it pools over {len(pooled)} axes")
    if any(p and not 0 < p < window[axis] <= _LARGEST_PADDED_WINDOW for axis in pooled for p in pads[axis]):
        raise Unsupported("its padding is negative or wide")

    others = [axis for axis in range(x.rank) if axis not in pooled]
    lead = [x.shape[axis] for axis in others]
    unit = [1] * (2 - len(pooled))

    def as_image(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (math.prod(lead[:-1]), math.prod(lead[-1:]), *unit, *(shape[axis] for axis in pooled))

    image = nodes.reshape(nodes.transpose(x, others + pooled), as_image(x.shape))
    attrs = {
        "window": (*unit, *(window[axis] for axis in pooled)),
        "strides": (*unit, *(strides[axis] for axis in pooled)),
        "pads": (*[(0, 0)] * len(unit), *(pads[axis] for axis in pooled)),
    }
    if kind == "sum":
        result = nodes.multiply(Node("average_pool", (image,), as_image(op.shape), attrs), math.prod(window))
    else:
        sign = 1 if kind == "max" else -1
        result = nodes.multiply(Node("max_pool", (nodes.multiply(image, sign),), as_image(op.shape), attrs), sign)
    return nodes.transpose(nodes.reshape(result, [op.shape[i] for i in others + pooled]), np.argsort(others + pooled))
