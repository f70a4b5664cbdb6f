"""Scales down sums that only norms read, such as a transformer's residual stream. T5's passes 65504.

A norm does not care about the scale of its input, and the power of two folds into the weights that write to the sum.
Large sums come from large weights, or from large gains of the norms that write to them, as in Gemma. So the constants
say how much room to make, and nothing has to be calibrated.
"""

import math
from collections import defaultdict

import numpy as np

from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.nodes import MOVEMENT, multiply
from jax_npu.compiler.passes.affine import by_constant
from jax_npu.compiler.program import walk
from jax_npu.compiler.types import HALF_MAX

_NORMS = ("layer_norm", "rms_norm")
_LINEAR = ("add", "subtract", *MOVEMENT)
_SMALLEST_WEIGHT_SCALE = 2.0**-7  # Far above the numbers that lose digits in half precision.
_FEWEST_HALVINGS, _MOST_HALVINGS = 3, 6
_MOST_HALVINGS_FOR_GAINS = 8  # An embedding of 0.02 still keeps all its digits.


def scale_down(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    users = defaultdict(list)
    for node in order:
        for x in node.inputs:
            users[x].append(node)
    inside: set[Node] = set()
    for node in reversed(order):
        if _is_linear(node) and node not in outputs and all(u in inside or u.op in _NORMS for u in users[node]):
            inside.add(node)

    def neighbours(node: Node) -> list[Node]:
        return [x for x in node.inputs if x in inside] + (users[node] if node in inside else [])

    bounds: dict[Node, float] = {}
    for node in order:
        bounds[node] = _share_of_norms(node, [bounds[x] for x in node.inputs])

    scales: dict[Node, float] = {}
    for node in order:
        if node.op in _NORMS and node not in scales:
            stream = walk([node], neighbours)
            terms = [x for y in stream for x in y.inputs if x not in inside]
            largest = max(bounds[y.inputs[0]] for y in stream if y.op in _NORMS)
            scales.update(dict.fromkeys(stream, min(_scale_for_weights(terms), _scale_for_gains(largest))))

    copies: dict[Node, Node] = {}
    for node in order:
        scale = scales.get(node, 1)
        inputs = [copies[x] if scale == 1 or x in inside else multiply(copies[x], scale) for x in node.inputs]
        if node.op == "multiply":  # Only one factor takes the scale.
            inputs[1] = copies[node.inputs[1]]
        copies[node] = node.on(*inputs)
        if node.op in _NORMS:
            copies[node].attrs["epsilon"] *= scale**2 if node.attrs["mode"] == "inside_sqrt" else scale
    return [copies[node] for node in outputs]


def _is_linear(node: Node) -> bool:
    """A sum times a constant counts. Any other product is a term, so that the scale merges with its constant."""
    return node.op in _LINEAR or (by_constant(node, "multiply") and node.inputs[0].op in ("add", "subtract"))


def _share_of_norms(node: Node, bounds: list[float]) -> float:
    """The most that the results of norms can add to a value. An element of one is at most the root of its length."""
    if node.op in _NORMS:
        return math.sqrt(math.prod(node.shape[axis] for axis in node.attrs["axes"]))
    if by_constant(node, "multiply") and bounds[0]:
        return bounds[0] * float(np.abs(node.inputs[1].value).max())
    if node.op in MOVEMENT:
        return max(bounds)
    return sum(bounds) if node.op in _LINEAR else 0


def _scale_for_gains(largest: float) -> float:
    if not HALF_MAX < largest < math.inf:
        return 1
    return 2.0 ** -min(math.ceil(math.log2(largest / HALF_MAX)), _MOST_HALVINGS_FOR_GAINS)


def _scale_for_weights(terms: list[Node]) -> float:
    weights = [x.inputs[1].value for x in terms if x.op == "matmul"]
    typical = [np.abs(w[:: len(w) // 64 or 1]).mean() for w in weights if w is not None]
    if not np.isfinite(typical).all():  # Such a layer is about to be sent to the host.
        return 1
    halvings = math.floor(math.log2(max(min(typical, default=0) / _SMALLEST_WEIGHT_SCALE, 1)))
    return 2.0 ** -min(halvings, _MOST_HALVINGS) if halvings >= _FEWEST_HALVINGS else 1
