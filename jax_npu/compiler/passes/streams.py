"""Scales down sums that only norms read, such as a transformer's residual stream. T5's passes 65504.

A norm does not care about the scale of its input, and the power of two folds into the weights that write to the sum.
Large sums come from large weights, so the weights say how much room to make, and nothing has to be calibrated.
"""

import math
from collections import defaultdict

import numpy as np

from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.nodes import MOVEMENT, multiply
from jax_npu.compiler.program import walk

_NORMS = ("layer_norm", "rms_norm")
_LINEAR = ("add", "subtract", *MOVEMENT)
_SMALLEST_WEIGHT_SCALE = 2.0**-7  # Far above the numbers that lose digits in half precision.
_FEWEST_HALVINGS, _MOST_HALVINGS = 3, 6


def scale_down(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    users = defaultdict(list)
    for node in order:
        for x in node.inputs:
            users[x].append(node)
    inside: set[Node] = set()
    for node in reversed(order):
        if node.op in _LINEAR and node not in outputs and all(u in inside or u.op in _NORMS for u in users[node]):
            inside.add(node)

    def neighbours(node: Node) -> list[Node]:
        return [x for x in node.inputs if x in inside] + (users[node] if node in inside else [])

    scales: dict[Node, float] = {}
    for node in order:
        if node.op in _NORMS and node not in scales:
            stream = walk([node], neighbours)
            scales.update(dict.fromkeys(stream, _scale([x for y in stream for x in y.inputs if x not in inside])))

    copies: dict[Node, Node] = {}
    for node in order:
        scale = scales.get(node, 1)
        inputs = (copies[x] if scale == 1 or x in inside else multiply(copies[x], scale) for x in node.inputs)
        copies[node] = node.on(*inputs)
        if node.op in _NORMS:
            copies[node].attrs["epsilon"] *= scale**2 if node.attrs["mode"] == "inside_sqrt" else scale
    return [copies[node] for node in outputs]


def _scale(terms: list[Node]) -> float:
    weights = [x.inputs[1].value for x in terms if x.op == "matmul"]
    typical = [np.abs(w[:: len(w) // 64 or 1]).mean() for w in weights if w is not None]
    if not np.isfinite(typical).all():  # Such a layer is about to be sent to the host.
        return 1
    halvings = math.floor(math.log2(max(min(typical, default=0) / _SMALLEST_WEIGHT_SCALE, 1)))
    return 2.0 ** -min(halvings, _MOST_HALVINGS) if halvings >= _FEWEST_HALVINGS else 1
