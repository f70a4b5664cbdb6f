"""Folds a layer norm's gain and shift into the dense layers after it: (n * g + s) @ w + b = n @ (g * w) + (s @ w + b).

That saves a pass of the NPU's array and its transfers for each norm.
"""

from collections import defaultdict

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, reshape, unviewed
from jax_npu.compiler.ir.graph import nodes_of, rebuilt
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.compiler.passes.fold.weights import SMALLEST_SAFE_WEIGHT

_VOCABULARY = 16384  # A layer this wide may share its weights with the embedding, and the file would have them twice.


def fold(outputs: list[Node]) -> list[Node]:
    """It folds only where nothing else reads the norm's result, since the pass would otherwise stay."""
    readers: dict[Node, list[Node | None]] = defaultdict(list)  # None stands for the caller.
    for x, reader in [*((x, None) for x in outputs), *((x, node) for node in nodes_of(outputs) for x in node.inputs)]:
        if not isinstance(reader, ops.Reshape):
            readers[unviewed(x, ops.Reshape)].append(reader)

    folds: dict[Node, tuple[Node, Node, Node]] = {}  # For each sum with a bias: the norm, its weights and its bias.
    for affine in [*readers]:
        found = [_folded(affine, layer, readers) for layer in readers[affine]]
        folds.update(filter(None, found) if all(found) else ())

    copies: dict[Node, Node] = {}

    def make(node: Node, inputs: list[Node]) -> Node:
        copies[node] = node.on(*inputs)
        if node in folds:
            (norm, weights, bias), layer = folds[node], node.inputs[0]
            copies[node] = add(layer.on(reshape(copies[norm], layer.inputs[0].shape), weights), bias)
            copies[node].origin = node.origin
        return copies[node]

    return rebuilt(outputs, make)


def _folded(
    affine: Node, layer: Node | None, readers: dict[Node, list[Node | None]]
) -> tuple[Node, tuple[Node, Node, Node]] | None:
    match affine, layer, layer and readers[layer]:
        case (
            ops.Add(ops.Multiply(norm, ops.Constant(gain)), ops.Constant(shift)),
            ops.Matmul(_, ops.Constant(weights, None) as stored, (False, False)),
            [ops.Add(product, ops.Constant(bias)) as biased],
        ) if product is layer and isinstance(unviewed(norm, ops.Reshape), ops.LayerNorm):
            lengths = {gain.size, gain.shape[-1], shift.size, shift.shape[-1], norm.shape[-1], len(weights)}
        case _:
            return None
    if weights.ndim != 2 or len(lengths) > 1 or norm.shape != affine.shape:
        return None
    if len(readers[stored]) > 1 or weights.shape[1] >= _VOCABULARY:
        return None
    with np.errstate(all="ignore"):
        weights, bias = weights * gain.reshape(-1, 1), bias + shift.ravel() @ weights
    fits = SMALLEST_SAFE_WEIGHT <= np.abs(weights).max() <= HALF_MAX and np.abs(bias).max() <= HALF_MAX
    return (biased, (norm, constant(weights), constant(bias))) if fits else None
