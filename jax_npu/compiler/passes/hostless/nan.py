"""Gives NaN its meaning in XLA. A region assumes finite values and falls back, which an exported model cannot.

What follows the last layer keeps NaN, as it does on the host. Between layers that would cost a pass over each ReLU.
"""

import math

import numpy as np

from jax_npu.compiler.ir import ops, ordering
from jax_npu.compiler.ir.builders import broadcast, elementwise
from jax_npu.compiler.ir.graph import nodes_of, rebuilt
from jax_npu.compiler.ir.hostless_ops import FromInteger, IsNan
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_MAX

# OpenVINO's other functions of one value keep NaN.
_LOSES_NAN = ops.Clamp | ops.Exp | ops.Hsigmoid | ops.Maximum | ops.Minimum | ops.Relu
# These give NaN only from NaN.
_MAKES_NO_NAN = _LOSES_NAN | ops.Abs | ops.MaxPool | ops.Movement | ops.ReduceMax | ops.ReduceMin | ops.Select


def drop_test_of_softplus(node: Node) -> Node | None:
    """Drops the select of `logaddexp`, `where(isnan(x - 0), x + 0, max(x, 0) + log1p(...))`, in a softplus.

    The activation is then recognised, and keeps NaN by itself.
    """
    match node:
        case ops.Select(ops.IfFinite(tested, False), total, ops.Add(ops.Maximum(x, ops.Constant()), ops.Log1p()) as y):
            if _terms(tested) == _terms(total) == _terms(x):
                return broadcast(y, node.shape)
    return None


def _terms(x: Node) -> set[Node]:
    terms = x.inputs if isinstance(x, ops.Add | ops.Subtract) else (x,)
    return {term for term in terms if not isinstance(term, ops.Constant)}


def spell_out_test(node: Node) -> Node | None:
    """Writes the tests of NaN, infinities and huge bounds, which a region assumes away or leaves to the host."""
    match node:
        case ops.IfFinite(x) if node.origin.name == "is_finite":
            return elementwise(ops.LessEqual, ops.Abs(x), float(np.finfo(F32).max))
        case ops.IfFinite(x, answer):
            return ops.LogicalNot(IsNan(x)) if answer else IsNan(x)
        # Intel's compiler clamps a constant infinity to 65504, which a computed one does not equal.
        case ops.Equal(x, ops.Constant(scalar=float(bound)) as y) if math.isinf(bound):
            return ops.LessEqual(x, y) if bound < 0 else ops.LessEqual(y, x)
        case ops.NotEqual(x, ops.Constant(scalar=float(bound)) as y) if math.isinf(bound):
            return ops.LogicalNot(ops.Equal(x, y))
        # On OpenVINO's CPU device, NaN is greater than any number, but it is not less than any.
        case ops.Greater(x, y) if x.dtype == F32:
            return ops.Less(y, x)
        case ops.GreaterEqual(x, y) if x.dtype == F32:
            return ops.LessEqual(y, x)
        case ops.Less() | ops.LessEqual():
            return _with_saturation(node)
    return None


def _with_saturation(test: ops.Comparison) -> Node | None:
    """Turns `x < -1e8` into `x <= c`, with c the next f32 below. It then holds if both sides are clamped to -65504."""
    for side, bound in enumerate(x.scalar or 0 for x in test.inputs):
        holds_beyond = (bound < 0) == (side == 1)
        if test.x.dtype == F32 and HALF_MAX < abs(bound) < math.inf and holds_beyond == isinstance(test, ops.Less):
            with np.errstate(over="ignore"):
                beyond = float(np.nextafter(F32.type(bound), F32.type(bound * math.inf)))
            operands = (test.x, beyond) if side else (beyond, test.y)
            return elementwise(ops.LessEqual if holds_beyond else ops.Less, *operands)
    return None


def keep_after_last_layer(outputs: list[Node]) -> list[Node]:
    nodes = nodes_of(outputs)
    layers: set[Node] = {node for node in nodes if isinstance(node, ops.Layer | ops.Attention)}
    skipped, after_layers = set(nodes_of(layers)), layers
    skipped.update(node.inputs[2] for node in nodes if _replaces_nan(node))
    numbers: set[Node] = set()  # The nodes that are never NaN.
    for node in nodes:
        if not after_layers.isdisjoint(node.inputs):
            after_layers.add(node)
        if _is_a_number(node) or (isinstance(node, _MAKES_NO_NAN) and numbers.issuperset(node.inputs)):
            numbers.add(node)
    # A layer spreads NaN over a whole row, and OpenVINO's softmax keeps such a row.
    skipped.update(node for node in after_layers if isinstance(node, ops.Softmax | ops.LogSoftmax))

    def make(node: Node, inputs: list[Node]) -> Node:
        copy = node.on(*inputs)
        suspects = [new for old, new in zip(node.inputs, inputs, strict=True) if old not in numbers]
        kept = _keeping_nan(copy, suspects) if node.dtype == F32 and node not in skipped else copy
        kept.origin = node.origin
        return kept

    return rebuilt(outputs, make)


def _replaces_nan(node: Node) -> bool:
    """Whether it is `where(isnan(x), a, f(x))`, and the only reader of `f(x)`."""
    match node:
        case ops.Select(IsNan(x), _, ops.Clamp(y) | ops.Maximum(y, ops.Constant()) | ops.Minimum(y, ops.Constant())):
            return x is y and node.on_false.users == 1
    return False


def _is_a_number(node: Node) -> bool:
    if isinstance(node, ops.Constant):
        return node.size == 1 and not np.isnan(node.value).any()
    return node.dtype != F32 or isinstance(node, FromInteger | ops.ToFloat)


def _keeping_nan(node: Node, suspects: list[Node]) -> Node:
    """`suspects` are the operands that may be NaN."""
    match node:
        case ops.ReduceMax(ops.ToFloat()) | ops.ReduceMin(ops.ToFloat()):
            pass
        case ops.ReduceMax(x, axes) | ops.ReduceMin(x, axes):
            return ordering.extreme(x, axes, is_least=isinstance(node, ops.ReduceMin))
        case ops.MaxPool(x) if suspects:
            has_nan = elementwise(ops.Less, 0, node.on(ops.ToFloat(IsNan(x))))
            return elementwise(ops.Select, has_nan, np.nan, node)
        case ops.Softmax(_, axes) | ops.LogSoftmax(_, axes) if suspects:
            return elementwise(ops.Select, IsNan(ops.ReduceSum(node, axes)), np.nan, node)
        case ops.Clamp(converts=True) if suspects:
            return elementwise(ops.Select, IsNan(node.x), 0, node)
    for x in suspects if isinstance(node, _LOSES_NAN) else ():
        if not isinstance(x, ops.Constant) or np.isnan(x.value).any():
            node = elementwise(ops.Select, IsNan(x), x, node)
    return node
