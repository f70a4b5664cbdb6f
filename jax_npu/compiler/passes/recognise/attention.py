"""Recognises attention, and moves what scales its scores onto the queries, which are fewer."""

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import multiply, reshape, swap_last_axes
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import is_weights


def scale_queries(node: Node) -> Node | None:
    """Scales the queries in place of the rows of the scores, if the scale is constant or the queries are smaller."""
    match node:
        case ops.Multiply(ops.Matmul(queries, keys) as scores, scale) if scores.users <= 1 and scale.shape[-1] == 1:
            if is_weights(keys) or scores.shape != node.shape or queries.rank != scores.rank:
                return None
            if isinstance(scale, ops.Constant) or queries.size < scores.size:
                return ops.Matmul(multiply(queries, scale), keys)
    return None


def recognise(node: Node) -> Node | None:
    """Makes one op of softmax(queries @ keys + bias) @ values, with or without the bias."""
    bias: Node | None
    match node:
        case ops.Matmul(ops.Softmax(ops.Matmul() as scores) as weights):
            bias, is_mask = None, False
        case ops.Matmul(ops.Softmax(ops.Add(ops.Matmul() as scores, term, is_mask)) as weights):
            bias = _with_batch_and_heads(term)
        case _:
            return None
    if max(weights.users, weights.x.users, scores.users) > 1 or weights.axes != (weights.rank - 1,):
        return None
    operands = [scores.x, swap_last_axes(scores.y), node.y]
    batch, shared = node.shape[:-2], (*node.shape[:-3], 1)  # The heads of a group may share their keys and values.
    if [x.shape[:-2] for x in operands] not in ([batch, batch, batch], [batch, shared, shared]):
        return None
    if node.rank > 4 or scores.shape != weights.shape or any(map(is_weights, operands)):
        return None
    queries, keys, values = map(_with_batch_and_heads, operands)
    return reshape(ops.Attention(queries, keys, values, bias, is_mask), node.shape)


def _with_batch_and_heads(x: Node) -> Node:
    return reshape(x, (*[1] * (4 - x.rank), *x.shape))
