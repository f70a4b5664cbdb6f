"""Gives attention one layout, however its heads are grouped, by moving only its small queries and results."""

import math
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import axis_groups, reshape, reshape_operand, swap_last_axes, transpose, unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape, with_length
from jax_npu.compiler.passes.normalise.algebra import is_weights
from jax_npu.compiler.passes.recognise.attention import steps_to


def _is_batched(node: Node) -> TypeGuard[ops.Matmul]:
    """Whether the node is a matmul whose operands have one and the same batch."""
    return isinstance(node, ops.Matmul) and node.rank > 2 and node.x.shape[:-2] == node.y.shape[:-2]


def shared_keys(node: Node) -> Node | None:
    """Makes the queries of a group of heads the rows of one matmul, so that no keys or values are repeated."""
    if not _is_batched(node) or not (y := _before_repeat(node.y)):
        return None
    x, heads = node.x, node.rank - 3
    if with_length(y.shape, heads, x.shape[heads]) != node.y.shape:
        return None
    rows = x.shape[-2] * x.shape[heads] // y.shape[heads]
    return reshape(ops.Matmul(reshape(x, (*y.shape[:-2], rows, x.shape[-1])), y), node.shape)


def _before_repeat(node: Node) -> Node | None:
    if isinstance(node, ops.Transpose):
        return (x := _before_repeat(node.x)) and transpose(x, node.order)
    # `@` drops a batch axis of length 1, and other code merges the batch with the heads.
    if isinstance(node, ops.Reshape) and node.rank > 2 and (x := _before_repeat(wide := node.x)) and x.rank > 2:
        repeats_heads = with_length(x.shape, x.rank - 3, wide.shape[-3]) == wide.shape
        heads, rest = divmod(node.shape[-3], wide.size // x.size)
        if repeats_heads and not rest and node.shape[-2:] == wide.shape[-2:]:
            return reshape(x, with_length(node.shape, node.rank - 3, heads))
    return node.x if isinstance(node, ops.Broadcast | ops.Upsample) else None


def transposed_scores(node: Node) -> Node | None:
    """Transposes a matmul's operands in place of its result, whose rows and columns an einsum may swap or reorder."""
    if not isinstance(node, ops.Transpose) or (view := node.x).users > 1:
        return None
    product = unviewed(view, ops.Reshape)
    if not _is_batched(product) or product.users > 1 or not (parts := _axes_by_part(view, product)):
        return None
    if any(map(is_weights, product.inputs)):
        return None
    (batch, rows, columns), order = parts, [axis for axis in node.order if view.shape[axis] > 1]
    new_rows, new_columns = ([axis for axis in order if axis in part] for part in (rows, columns))
    x, y = _reordered(product.x, -2, view, rows, new_rows), _reordered(product.y, -1, view, columns, new_columns)
    changed = (old for old, new in zip(product.inputs, (x, y), strict=True) if new is not old)
    # An operand that is transposed already costs nothing, since two transposes merge.
    if sum(old.size for old in changed if not isinstance(unviewed(old, ops.Reshape), ops.Transpose)) > product.size:
        return None
    if order == batch + new_rows + new_columns:
        return reshape(ops.Matmul(x, y), node.shape)
    if order == batch + new_columns + new_rows:
        return reshape(ops.Matmul(swap_last_axes(y), swap_last_axes(x)), node.shape)
    return None


def _axes_by_part(view: Node, matrices: Node) -> list[list[int]] | None:
    """The long axes of a reshape that come from the batch, from the rows and from the columns, unless it mixes them."""
    parts: list[list[int]] = [[], [], []]
    for old, new in axis_groups(matrices.shape, view.shape):
        kinds = {max(0, axis - matrices.rank + 3) for axis in old}
        if len(kinds) > 1:
            return None
        parts[kinds.pop()] += new
    return parts


def _reordered(x: Node, axis: int, view: Node, before: list[int], after: list[int]) -> Node:
    """Reorders an axis of x, which merges the axes `before` of `view`, so that it merges them in the order `after`."""
    if before == after:
        return x
    axis %= x.rank
    split = reshape(x, (*x.shape[:axis], *(view.shape[i] for i in before), *x.shape[axis + 1 :]))
    order = (*range(axis), *(axis + before.index(i) for i in after), *range(axis + len(before), split.rank))
    return reshape(transpose(split, order), x.shape)


def _scores_of(node: Node) -> tuple[ops.Reshape, list[Node]] | None:
    """For a softmax of a reshaped matmul: that reshape, and the elementwise steps between it and the softmax."""
    match steps_to(node):
        case scores, [ops.Reshape() as view, *steps, _] if _is_batched(scores) and scores.shape[-1] == node.shape[-1]:
            if view.shape == node.shape and not any(isinstance(step, ops.Reshape) for step in steps):
                return view, steps
    return None


def split_groups(node: Node) -> Node | None:
    """Gives the scores separate axes for the groups and for their heads, if the matmul has a group's heads as rows."""
    if not (found := _scores_of(node)):
        return None
    (view, steps), (*batch, rows, keys) = found, found[0].x.shape
    if node.rank < 3 or not 1 < (tokens := node.shape[-2]) < rows or rows % tokens or _axes_by_part(view, view.x):
        return None
    scores = reshape(view.x, shape := (*batch, rows // tokens, tokens, keys))
    for step in steps:
        scores = step.on(scores, *(reshape_operand(mask, node.shape, shape) for mask in step.inputs[1:]))
    return reshape(ops.Softmax(scores, (scores.rank - 1,)), node.shape)


def softmax_by_head(node: Node) -> Node | None:
    """Does the masking and the softmax in the shape of the matmul that gives the scores."""
    if not (found := _scores_of(node)):
        return None
    view, steps = found
    keys, masks = view.x.inputs[1], [mask for step in steps for mask in step.inputs[1:]]
    scores, order = _heads_as_batch(view, masks)
    shape = tuple(node.shape[axis] for axis in order)
    moved = {mask: reshape_operand(transpose(mask, order), shape, scores.shape) for mask in masks}
    if any(mask.size < moved[mask].size == scores.size > keys.size for mask in masks):
        return None  # A mask would have to be repeated for every head.
    for step in steps:
        scores = step.on(scores, *(moved[mask] for mask in step.inputs[1:]))
    return transpose(reshape(ops.Softmax(scores, (scores.rank - 1,)), shape), np.argsort(order))


def _heads_as_batch(view: ops.Reshape, masks: list[Node]) -> tuple[Node, list[int]]:
    """The matmul behind a reshape, and the order in which it has the reshape's axes.

    If its rows are both tokens and the heads of a group, the heads become a batch that shares its keys and its mask.
    """
    scores, order = view.x, list(range(view.rank))
    if not (parts := _axes_by_part(view, scores)) or len(rows := parts[1]) != 2:
        return scores, order
    head, token = sorted(rows, key=lambda axis: (any(x.shape[axis] > 1 for x in masks), view.shape[axis]))
    order[rows[0]], order[rows[1]] = head, token
    (queries, keys), groups = scores.inputs, math.prod(scores.shape[:-2])
    queries = _reordered(queries, -2, view, rows, [head, token])
    queries = reshape(queries, (groups, view.shape[head], view.shape[token], queries.shape[-1]))
    return ops.Matmul(queries, swap_last_axes(_with_batch(swap_last_axes(keys), (groups, 1)))), order


def _with_batch(x: Node, batch: Shape) -> Node:
    return reshape(x, (*batch, *x.shape[-2:]))


def rows_after_values(node: Node) -> Node | None:
    """Reorders the rows of attention's result in place of those of its softmax, which is larger."""
    if not _is_batched(node):
        return None
    (weights, values), moves, groups = node.inputs, [], math.prod(node.shape[:-2])
    while _reorders_rows(weights, groups):
        moves.append(weights)
        weights = weights.inputs[0]
    if not moves or not isinstance(weights, ops.Softmax) or not 2 < weights.rank <= 4:
        return None
    batches = (weights.shape[:-2], (*weights.shape[:-3], 1))
    if (batch := next((shape for shape in batches if math.prod(shape) == groups), None)) is None:
        return None
    result: Node = ops.Matmul(weights, _with_batch(values, batch))
    for move in reversed(moves):
        shape = (*move.shape[:-1], node.shape[-1])
        result = replace(move, x=result, dims=shape) if isinstance(move, ops.Reshape) else move.on(result)
    return result


def _reorders_rows(node: Node, groups: int) -> bool:
    """Whether the node only moves whole rows, each within its own of this many equal groups."""
    match node:
        case ops.Reshape(x):
            return node.shape[-1:] == x.shape[-1:]
        case ops.Transpose(_, order):
            moved = [axis for axis, source in enumerate(order) if source != axis]
            return moved[-1] < node.rank - 1 and math.prod(node.shape[: moved[0]]) % groups == 0
    return False
