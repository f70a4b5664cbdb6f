"""Prepares a region's backward pass for loss scaling, so that its small values keep their digits in f16.

A backward pass is linear in the values that it starts from, its *seeds*, such as 1 / batch for a mean loss. Here each
seed becomes an input of its own. The plugin multiplies these by a power of two as it copies them in, and divides the
gradients by it as it copies them out (plugin/loss_scale.h). JAX's names only guide the search: whichever operand of a
product is taken for its cotangent, the result is exact.
"""

import math
from collections.abc import Collection
from enum import IntEnum

import numpy as np

from jax_npu.compiler.hlo.groups import LAYOUTS
from jax_npu.compiler.hlo.program import Op, viewed
from jax_npu.compiler.hlo.types import constant, tensor_type
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32


class _Evidence(IntEnum):
    """How sure it is that a value is a cotangent, and not a factor from the forward pass."""

    NONE = 0  # It is not linear in any leaf.
    LEAF = 1  # It is a constant or an input, or a view of one.
    FIRST_OPERAND = 2  # The same, and it is the first operand of a dot, which is where JAX puts a cotangent.
    COMPUTED = 3  # The backward pass has computed it.
    BEHIND_A_DOT = 4


def with_scaled_cotangents(outputs: list[Node], backward: Collection[Op]) -> tuple[list[Node], list[bool]]:
    """The outputs, with their seeds as inputs, and whether each is linear in those."""
    order = nodes_of(outputs) if backward else []
    carriers, evidence = _carriers(order, backward)

    # If a dot's result were needed both scaled and unscaled, it would run twice. Its outputs then stay unscaled.
    scaled = [x for x in outputs if evidence.get(x, _Evidence.NONE) >= _Evidence.COMPUTED]
    while True:
        linear: list[Node] = walk(scaled, lambda node: [node.inputs[i] for i in carriers[node]])
        factors = (x for node in linear for i, x in enumerate(node.inputs) if i not in carriers[node])
        plain = nodes_of([*(x for x in outputs if x not in scaled), *factors])
        if not (twice := set(linear).intersection(node for node in plain if isinstance(node, ops.Layer))):
            break
        for node in linear:
            if any(node.inputs[i] in twice for i in carriers[node]):
                twice.add(node)
        scaled = [x for x in scaled if x not in twice]

    copies: dict[Node, Node] = {}
    for node in linear:
        inputs = (copies[x] if i in carriers[node] else x for i, x in enumerate(node.inputs))
        copies[node] = node.on(*inputs) if node.inputs else _seed(node, next(iter(backward)))
    return [copies[x] if x in scaled else x for x in outputs], [x in scaled for x in outputs]


def _carriers(order: list[Node], backward: Collection[Op]) -> tuple[dict[Node, list[int]], dict[Node, _Evidence]]:
    """For each node, which operands must be scaled to scale it, and how sure it is that it is a cotangent."""
    firsts = {viewed(op.inputs[0]) for op in backward if op.name == "dot_general"}
    carriers: dict[Node, list[int]] = {}
    evidence: dict[Node, _Evidence] = {}
    for node in order:
        carriers[node], evidence[node] = [], _Evidence.NONE
        if isinstance(node, ops.Input) and node.dtype == F32 and not node.is_state:
            evidence[node] = _Evidence.FIRST_OPERAND if viewed(node.source) in firsts else _Evidence.LEAF
            if viewed(node.source, LAYOUTS) in backward:
                evidence[node] = _Evidence.COMPUTED
        elif isinstance(node, ops.Constant) and node.dtype == F32:
            evidence[node] = _Evidence.LEAF if np.isfinite(node.value).all() else _Evidence.NONE
        elif node.origin in backward or isinstance(node, ops.Movement):
            places = carriers[node] = _linear_operands(node, evidence)
            if places and all(found := [evidence[node.inputs[i]] for i in places]):
                is_product = isinstance(node, ops.Multiply | ops.Divide)
                own = _Evidence.BEHIND_A_DOT if isinstance(node, ops.Layer) else _Evidence.COMPUTED * is_product
                evidence[node] = _Evidence(max(own, *found))
    return carriers, evidence


def _linear_operands(node: Node, evidence: dict[Node, _Evidence]) -> list[int]:
    """The positions of the operands that, scaled together, scale the node. Empty if there are none."""
    match node:
        case ops.Multiply():
            return [max((0, 1), key=lambda i: (evidence[node.inputs[i]], -builders.unbroadcast(node.inputs[i]).size))]
        case ops.Layer():
            varying = [i for i in (0, 1) if not isinstance(node.inputs[i], ops.Stored)]
            return sorted(varying, key=lambda i: -evidence[node.inputs[i]])[:1]
        case ops.Add() | ops.Subtract() | ops.Movement():
            return list(range(len(node.inputs)))
        case ops.Select():
            return [1, 2]
        case ops.Update() | ops.SetRow():
            return [0, 2]
        case ops.Divide() | ops.ReduceSum() | ops.AveragePool() | ops.Take() | ops.Pad(fill=0):
            return [0]
    return []


def _seed(leaf: Node, any_op: Op) -> Node:
    """The leaf, from an input that nothing else reads. `any_op` gives the MLIR context."""
    if isinstance(leaf, ops.Input):
        source = leaf.source
        copy = Op("seed", (source,), source.types, source.shape, source.dtype, build=lambda value: value)
        return ops.Input(leaf.shape, copy, is_seed=True)
    assert isinstance(leaf, ops.Constant)
    if not (largest := float(np.abs(leaf.value).max())):
        return leaf
    # An array c becomes `seed * (c / unit)`, where the seed is the scalar `unit`.
    unit = leaf.scalar or 2.0 ** math.floor(math.log2(largest))
    number = Op("seed", (), (tensor_type((), F32, any_op.types[0].context),), (), F32, build=lambda: constant(unit))
    seed = builders.reshape(ops.Input((), number, is_seed=True), (1,) * leaf.rank)
    return seed if leaf.scalar else builders.multiply(seed, builders.constant(leaf.value / unit))
