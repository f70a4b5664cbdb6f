"""Scales down sums that only norms read, such as a transformer's residual sum, which exceeds 65504 in T5.

A norm does not care about the scale of its input, and the power of two folds into the weights that write to the sum.
Large sums come from large weights, or from large gains of the norms that write to them, as in Gemma. So the constants
say how much room to make, and nothing has to be calibrated.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import multiply
from jax_npu.compiler.ir.graph import nodes_of, rebuilt, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_MAX, LEAST_LAYER_EPSILON, LEAST_RMS_EPSILON

_SMALLEST_WEIGHT_SCALE = 2.0**-7  # A typical scaled weight stays above this. f16 loses digits below 2**-14.
_FEWEST_HALVINGS, _MOST_HALVINGS = 3, 6
_MOST_HALVINGS_FOR_GAINS = 8  # An embedding of 0.02, over 2**8, still has all its digits in f16.

_Reader = ops.Norm | ops.InUnits  # A norm ignores its input's scale, and `InUnits` has the plugin undo it.


def scale_down(outputs: list[Node], normalised: Collection[int] = ()) -> list[Node]:
    """Multiplies the terms of each such sum by a power of two, and the epsilons of its norms to match.

    `normalised` numbers the outputs that the host goes on to sum and normalise. They may come out `InUnits`.
    """
    outputs = [ops.InUnits(x) if number in normalised else x for number, x in enumerate(outputs)]
    order = nodes_of(outputs)
    users = defaultdict(list)
    for node in order:
        for x in node.inputs:
            users[x].append(node)
    inside: set[Node] = set()  # These linear ops reach nothing but norms, so they may hold scaled values.
    for node in reversed(order):
        if _is_linear(node) and node not in outputs and all(u in inside or isinstance(u, _Reader) for u in users[node]):
            inside.add(node)

    def neighbours(node: Node) -> list[Node]:
        # A term that is also a result takes one scale for both uses, so that it can fold into the weights.
        shared = (x for x in node.inputs if any(isinstance(u, ops.InUnits) for u in users[x]))
        others = [u for x in shared for u in users[x] if u in inside or isinstance(u, _Reader)]
        return [x for x in node.inputs if x in inside] + (users[node] if node in inside else []) + others

    bounds: dict[Node, float] = {}
    # Reading a resident gain's magnitude ties the plan to it, so only the gains that feed a norm's input are read.
    for node in walk((node.x for node in order if isinstance(node, _Reader)), _bounded_inputs):
        bounds[node] = _bound_from_norms(node, bounds)

    scales: dict[Node, float] = {}
    for node in order:
        if isinstance(node, _Reader) and node not in scales:
            residual: list[Node] = walk([node], neighbours)
            terms = [x for y in residual for x in y.inputs if x not in inside]
            largest = max(bounds[y.x] for y in residual if isinstance(y, _Reader))
            wanted = min(_scale_for_weights(terms), _scale_for_gains(largest))
            least = max((_least_scale(y) for y in residual if isinstance(y, ops.Norm)), default=0)
            scales.update(dict.fromkeys(residual, max(least, wanted)))

    times = cache(multiply)

    def scaled(node: Node, copies: list[Node]) -> Node:
        if (scale := scales.get(node, 1)) == 1:
            return copies[0] if isinstance(node, ops.InUnits) else node.on(*copies)
        inputs = [new if x in inside else times(new, scale) for x, new in zip(node.inputs, copies, strict=True)]
        match node:
            case ops.Multiply():  # Only the first factor takes the scale.
                return node.on(inputs[0], copies[1])
            case ops.Norm(epsilon=epsilon):
                return replace(node, x=inputs[0], epsilon=epsilon * scale**2)
            case ops.InUnits():
                return ops.InUnits(inputs[0], 1 / scale)
        return node.on(*inputs)

    return rebuilt(outputs, scaled)


def _least_scale(norm: ops.Norm) -> float:
    """The least power of two, up to 1, that leaves the norm an epsilon which Intel's compiler does not raise."""
    floor = LEAST_LAYER_EPSILON if isinstance(norm, ops.LayerNorm) else LEAST_RMS_EPSILON / norm.length
    return min(1, 2.0 ** math.ceil(math.log2(floor / norm.epsilon) / 2))


def _is_linear(node: Node) -> bool:
    """Whether a scale is passed through the node. Other products are terms, whose constants absorb the scale."""
    match node:
        case ops.Add() | ops.Subtract() | ops.Movement() | ops.Multiply(ops.Add() | ops.Subtract(), ops.Constant()):
            return True
    return False


def _bounded_inputs(node: Node) -> tuple[Node, ...]:
    return node.inputs if isinstance(node, ops.Multiply | ops.Movement | ops.Add | ops.Subtract) else ()


def _bound_from_norms(node: Node, bounds: dict[Node, float]) -> float:
    """The most that the results of norms can add to a value."""
    match node:
        case ops.Norm(length=length):  # An element of a normalised row is at most the root of the row's length.
            return math.sqrt(length)
        case ops.Multiply(x, y) if bounds[x] or bounds[y]:
            return bounds[x] * _largest(y) + bounds[y] * _largest(x)
        case ops.Movement():
            return max(bounds[x] for x in node.inputs)
        case ops.Add(x, y) | ops.Subtract(x, y):
            return bounds[x] + bounds[y]
    return 0


def _largest(gain: Node) -> float:
    """About the largest magnitude of a gain such as `w` or `1 + w`. It is 0 for a value that is not made of weights."""
    match gain:
        case ops.Constant(value):
            return float(np.abs(value).max())
        case ops.Resident(magnitudes=magnitudes):
            bound = 1.0
            while magnitudes.largest.reaches(1.5 * bound):
                bound *= 2
            return bound
        case ops.Add(ops.Resident() as x, ops.Constant() as y):
            return _largest(x) + _largest(y)
    return 0


def _scale_for_gains(largest: float) -> float:
    if not HALF_MAX < largest < math.inf:
        return 1
    return 2.0 ** -min(math.ceil(math.log2(largest / HALF_MAX)), _MOST_HALVINGS_FOR_GAINS)


def _scale_for_weights(terms: list[Node]) -> float:
    """The power of two that the weights of the terms can take without losing digits, or 1 if it would gain little."""
    weights = [x.y.value for x in terms if isinstance(x, ops.Matmul) and isinstance(x.y, ops.Constant)]
    typical = [np.abs(w[:: len(w) // 64 or 1]).mean() for w in weights]
    residents = [x.y for x in terms if isinstance(x, ops.Matmul) and isinstance(x.y, ops.Resident) and x.y.has_floats]
    # A layer whose weights are not finite is about to be sent to the host.
    if not (weights or residents) or not np.isfinite(typical).all():
        return 1
    for halvings in range(_MOST_HALVINGS, _FEWEST_HALVINGS - 1, -1):
        least = _SMALLEST_WEIGHT_SCALE * 2**halvings
        if all(each >= least for each in typical) and all(
            w.magnitudes.typical.reaches(least / abs(w.scale)) for w in residents
        ):
            return 2.0**-halvings
    return 1
