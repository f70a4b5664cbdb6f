"""Quicker forms that only an exported model gets."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import (
    constant,
    is_made_of_weights,
    multiply,
    narrow,
    reshape,
    swap_last_axes,
    unviewed,
)
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.tune.vectors import in_shape, is_dense_result
from jax_npu.target import Target

_PIXELS_IN_A_ROW = 4  # Intel's compiler runs a dense layer on T tokens as a convolution of T / 4 by 4 pixels.
_FEWEST_TOKENS, _FEWEST_FEATURES = 16, 64


def sum_as_image(node: Node, target: Target) -> Node | None:
    """Adds a dense layer's result to the residual stream in the shape that it has on the NPU, which saves transfers."""
    if not isinstance(node, ops.Add) or not target.is_slow_at_row_sums or node.x.shape != node.y.shape:
        return None
    if (
        node.rank not in (2, 3)
        or any(map(is_made_of_weights, node.inputs))
        or not any(map(is_dense_result, node.inputs))
    ):
        return None
    tokens, features = node.size // node.shape[-1], node.shape[-1]
    if tokens < _FEWEST_TOKENS or tokens % _PIXELS_IN_A_ROW or features % target.lanes:
        return None
    return in_shape(node, (1, tokens // _PIXELS_IN_A_ROW, _PIXELS_IN_A_ROW, features))


def flag_before_heads(node: Node) -> Node | None:
    """Applies the number that zeroes the scores of a fully masked row before the queries are split into heads."""
    match node:
        case ops.Multiply(ops.Reshape(x) as heads, flag) if flag.size == 1 and not isinstance(flag, ops.Constant):
            if x.size == x.shape[-1] and heads.users <= 1 and is_dense_result(x):
                return reshape(multiply(x, reshape(flag, (1,) * x.rank)), node.shape)
    return None


def as_one_wide_head(node: Node, target: Target) -> Node | None:
    """Runs one token's attention as one wide head, with a query for each head that is zero outside its features.

    It reads a cache of (positions, heads, features) as it lies. Query h's result for head h is kept.
    """
    if not isinstance(node, ops.Attention) or not target.is_slow_at_heads:
        return None
    (batch, heads, tokens, features), length = node.queries.shape, node.keys.shape[2]
    if (batch, tokens) != (1, 1) or not 1 < heads <= target.lanes or (node.bias and node.bias.shape[1] > 1):
        return None
    caches = [_by_position(x, (length, heads, features)) for x in (node.keys, node.values)]
    if None in caches:
        return None
    own = np.repeat(np.eye(target.lanes, heads), features, 1)[None, None]
    queries = multiply(reshape(node.queries, (1, 1, 1, heads * features)), constant(own))
    blocks = reshape(node.on(queries, *filter(None, caches), *node.inputs[3:]), (target.lanes * heads, features))
    return reshape(narrow(blocks, 0, 0, heads * heads, heads + 1), node.shape)


def _by_position(x: Node, shape: tuple[int, int, int]) -> Node | None:
    """The cache with one head of all the features, if x is a transpose of a cache of this shape."""
    length, heads, features = shape
    moved = unviewed(x, ops.Reshape)
    if isinstance(moved, ops.Transpose) and x.shape == (1, heads, length, features):
        long = [axis for axis in moved.order if moved.x.shape[axis] > 1]
        if [moved.x.shape[axis] for axis in long] == [heads, length, features] and long[1] < long[0] < long[2]:
            return reshape(moved.x, (1, 1, length, heads * features))
    return None


def pooling_as_matmul(node: Node) -> Node | None:
    """Turns `sum(x * weights[..., None], tokens)` into `weights @ x`. The NPU would sum in four padded steps."""
    match node:
        case ops.ReduceSum(ops.Multiply(shape=(1, tokens, features)) as product, (1,)) if product.users <= 1:
            weights, x = sorted(product.inputs, key=lambda each: each.size)
            is_large = tokens >= _FEWEST_TOKENS and features >= _FEWEST_FEATURES
            if is_large and x.shape == product.shape and weights.shape == (1, tokens, 1):
                return ops.Matmul(swap_last_axes(weights), x)
    return None
