"""Gives NaN its meaning in XLA. A region assumes finite values and falls back, which an exported model cannot.

What follows the last layer keeps NaN, as it does on the host. Between layers that would cost a pass over each ReLU.
"""

import numpy as np

from jax_npu.compiler.ir import exact_builders as exact
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import broadcast, elementwise
from jax_npu.compiler.ir.exact_ops import IsFinite, IsNan
from jax_npu.compiler.ir.graph import nodes_of, rebuilt
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import F32


def drop_test_of_softplus(node: Node) -> Node | None:
    """Drops the select of `logaddexp`, `where(isnan(a - b), a + b, y)`, so that a softplus is recognised."""
    match node:
        case ops.Select(ops.IfFinite(tested, False), total, y) if _terms(tested) == _terms(total):
            return broadcast(y, node.shape)
    return None


def _terms(x: Node) -> set[Node]:
    terms = x.inputs if isinstance(x, ops.Add | ops.Subtract) else (x,)
    return {term for term in terms if not isinstance(term, ops.Constant)}


def test_for_real(node: Node) -> Node | None:
    match node:
        case ops.IfFinite(x) if node.origin.name == "is_finite":
            return IsFinite(x)
        case ops.IfFinite(x, answer):
            return ops.LogicalNot(IsNan(x)) if answer else IsNan(x)
        # On OpenVINO's CPU device, NaN is greater than any number, but it is not less than any.
        case ops.Greater(x, y) if x.dtype == F32:
            return ops.Less(y, x)
        case ops.GreaterEqual(x, y) if x.dtype == F32:
            return ops.LessEqual(y, x)
    return None


def keep_after_last_layer(outputs: list[Node]) -> list[Node]:
    early = set(nodes_of(node for node in nodes_of(outputs) if isinstance(node, ops.Layer | ops.Attention)))

    def make(node: Node, inputs: list[Node]) -> Node:
        copy = node.on(*inputs)
        kept = copy if node in early or node.dtype != F32 else _keeping_nan(copy)
        kept.origin = node.origin
        return kept

    return rebuilt(outputs, make)


def _keeping_nan(node: Node) -> Node:
    match node:
        case ops.ReduceMax(ops.ToFloat()) | ops.ReduceMin(ops.ToFloat()):
            pass
        case ops.ReduceMax(x, axes) | ops.ReduceMin(x, axes):
            return exact.extreme(x, axes, is_least=isinstance(node, ops.ReduceMin))
        case ops.MaxPool(x):
            has_nan = elementwise(ops.Less, 0, node.on(ops.ToFloat(IsNan(x))))
            return elementwise(ops.Select, has_nan, np.nan, node)
        case ops.Clamp(converts=True):
            return elementwise(ops.Select, IsNan(node.x), 0, node)
        case ops.Maximum() | ops.Minimum() | ops.Unary() if not node.has(Trait.KEEPS_NAN):
            for x in node.inputs:
                if x.dtype == F32 and not isinstance(x, ops.Constant):
                    node = elementwise(ops.Select, IsNan(x), x, node)
    return node
