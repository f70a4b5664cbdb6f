"""Quicker forms of attention and of its projections."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, broadcast, concat, constant, narrow, swap_last_axes, unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target

_FEWEST_OUTPUTS = 256


def mask_as_channel(node: Node, target: Target) -> Node | None:
    """Adds a mask of keys inside the product of queries and keys, which saves a pass over all the scores.

    The keys get the mask as one more feature, and the queries get a 1 there.
    """
    match node:
        case ops.Attention(queries, keys, values, Node(shape=(_, 1, 1, _)) as mask) if mask.shape[3] == keys.shape[2]:
            if min(queries.shape[2], keys.shape[2]) < target.tokens_worth_a_mask_feature:
                return None
            extra = target.lanes - keys.shape[3] % target.lanes
            ones = constant(np.broadcast_to(np.float32(1), (*queries.shape[:3], extra)))
            zeros = constant(np.zeros((mask.shape[0], 1, keys.shape[2], extra - 1)))
            columns = broadcast(concat([swap_last_axes(mask), zeros], 3), (*keys.shape[:3], extra))
            return ops.Attention(concat([queries, ones], 3), concat([keys, columns], 3), values)
    return None


def split_projection(node: Node) -> Node | None:
    """Gives each of the queries, keys and values a dense layer of its own, where one layer makes all three.

    That saves the slices' copies, and lets the scale of the queries fold into their weights.
    """
    match node:
        case ops.Slice(ops.Add(ops.Matmul(_, ops.Constant()) as layer, ops.Constant() as bias) as whole, [*_, cut]):
            if layer.users > 1 or layer.shape != whole.shape or bias.shape[-1] != layer.shape[-1]:
                return None
        case _:
            return None
    is_a_third = whole.users == 3 and 3 * len(cut) == whole.shape[-1] and node.shape[:-1] == whole.shape[:-1]
    if not is_a_third or cut.step > 1 or len(cut) < _FEWEST_OUTPUTS:
        return None
    weights, own_bias = (narrow(x, x.rank - 1, cut.start, cut.stop) for x in (layer.y, bias))
    return add(layer.on(layer.x, weights), own_bias)


def fence_queries(node: Node) -> Node | None:
    """Keeps attention whole where it has no mask, and constant dense layers make its queries, keys and values.

    Intel's compiler would compute such attention head by head. With narrow heads that takes half as long again, and
    it refuses some spellings.
    """
    if isinstance(node, ops.Attention) and node.shape[1] > 1 and not node.bias and all(map(_is_projected, node.inputs)):
        return node.on(ops.Fence(node.queries), node.keys, node.values)
    return None


def _is_projected(x: Node) -> bool:
    match unviewed(x):
        case ops.Add(y, ops.Constant()):
            return _is_projected(y)
        case ops.Matmul(_, ops.Constant()):
            return True
    return False
