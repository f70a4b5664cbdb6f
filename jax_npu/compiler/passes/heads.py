"""Brings attention into one form, however its heads are grouped, and keeps it from moving its large arrays.

Those are the keys, the values and the scores. The queries and the results move in their place.
"""

import math

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import along, matmul, reshape, swap_last_axes, transpose
from jax_npu.compiler.types import Shape


def _is_batched(node: Node) -> bool:
    """Whether it is a matmul whose operands have one and the same batch."""
    return node.op == "matmul" and node.rank > 2 and node.inputs[0].shape[:-2] == node.inputs[1].shape[:-2]


def shared_keys(node: Node) -> Node | None:
    """In decoding, keys and values are not repeated for each head of a group: its queries become rows of one matmul."""
    if not _is_batched(node) or not (y := _before_repeat(node.inputs[1])):
        return None
    x, heads = node.inputs[0], node.rank - 3
    if nodes.with_length(y.shape, heads, x.shape[heads]) != node.inputs[1].shape:
        return None
    if x.shape[-2] >= min(y.shape[-2:]):  # With this many queries, a mask for each head would outgrow the keys.
        return None
    rows = x.shape[-2] * x.shape[heads] // y.shape[heads]
    return reshape(matmul(reshape(x, (*y.shape[:-2], rows, x.shape[-1])), y), node.shape)


def _before_repeat(node: Node) -> Node | None:
    if node.op == "transpose":
        return (x := _before_repeat(node.inputs[0])) and transpose(x, node.attrs["order"])
    return node.inputs[0] if node.op in ("broadcast", "upsample") else None


def transposed_scores(node: Node) -> Node | None:
    """An einsum's result may have its rows and columns swapped, or each in another order."""
    if node.op != "transpose" or (view := node.inputs[0]).users > 1:
        return None
    product = view.inputs[0] if view.op == "reshape" else view
    if not _is_batched(product) or product.users > 1 or not (parts := _axes_by_part(view, product)):
        return None
    (x, y), (batch, rows, columns) = product.inputs, parts
    if "constant" in (x.op, y.op):
        return None
    order = [axis for axis in node.attrs["order"] if view.shape[axis] > 1]
    new_rows, new_columns = ([axis for axis in order if axis in part] for part in (rows, columns))
    reordered = _reordered(x, -2, view, rows, new_rows), _reordered(y, -1, view, columns, new_columns)
    moved = sum(old.size for old, new in zip((x, y), reordered, strict=True) if new is not old and not _is_moved(old))
    if moved > product.size:
        return None
    x, y = reordered
    if order == batch + new_rows + new_columns:
        return reshape(matmul(x, y), node.shape)
    if order == batch + new_columns + new_rows:
        return reshape(matmul(swap_last_axes(y), swap_last_axes(x)), node.shape)
    return None


def _is_moved(x: Node) -> bool:
    """Then one more transpose merges with the first."""
    return (x.inputs[0] if x.op == "reshape" else x).op == "transpose"


def _axes_by_part(view: Node, matrices: Node) -> list[list[int]] | None:
    """The long axes of a reshape that come from the batch, from the rows and from the columns, unless it mixes them."""
    parts: list[list[int]] = [[], [], []]
    for old, new in nodes.axis_groups(matrices.shape, view.shape):
        kinds = {max(0, axis - matrices.rank + 3) for axis in old}
        if len(kinds) > 1:
            return None
        parts[kinds.pop()] += new
    return parts


def _reordered(x: Node, axis: int, view: Node, before: list[int], after: list[int]) -> Node:
    """One axis of `x` stands for these axes of `view`, and gets them in another order."""
    if before == after:
        return x
    axis %= x.rank
    split = reshape(x, (*x.shape[:axis], *(view.shape[i] for i in before), *x.shape[axis + 1 :]))
    order = (*range(axis), *(axis + before.index(i) for i in after), *range(axis + len(before), split.rank))
    return reshape(transpose(split, order), x.shape)


def softmax_by_head(node: Node) -> Node | None:
    """Does the masking and the softmax in the shape of the matmul that gives the scores."""
    if node.op != "softmax" or node.attrs["axes"] != (node.rank - 1,):
        return None
    steps, view = [], node.inputs[0]
    while view.op in nodes.ELEMENTWISE and view.inputs[0].shape == node.shape and view.users <= 1:
        steps.append(view)
        view = view.inputs[0]
    if view.op != "reshape" or not _is_batched(scores := view.inputs[0]) or scores.users > 1:
        return None
    if scores.shape[-1] != node.shape[-1]:
        return None
    keys, masks = scores.inputs[1], [mask for step in steps for mask in step.inputs[1:]]
    scores, order = _heads_as_batch(view, masks)
    shape = tuple(node.shape[axis] for axis in order)
    moved = {mask: nodes.reshape_operand(transpose(mask, order), shape, scores.shape) for mask in masks}
    if any(mask.size < moved[mask].size == scores.size > keys.size for mask in masks):
        return None  # A mask would have to be repeated for every head.
    for step in reversed(steps):
        scores = step.on(scores, *(moved[mask] for mask in step.inputs[1:]), shape=scores.shape)
    return transpose(reshape(along("softmax", scores, [scores.rank - 1]), shape), np.argsort(order))


def _heads_as_batch(view: Node, masks: list[Node]) -> tuple[Node, list[int]]:
    """The matmul behind a reshape, and the order in which it has the reshape's axes.

    If its rows are both tokens and the heads of a group, the heads become a batch that shares its keys and its mask.
    """
    (scores,), order = view.inputs, list(range(view.rank))
    if not (parts := _axes_by_part(view, scores)) or len(rows := parts[1]) != 2:
        return scores, order
    head, token = sorted(rows, key=lambda axis: (any(x.shape[axis] > 1 for x in masks), view.shape[axis]))
    order[rows[0]], order[rows[1]] = head, token
    (queries, keys), groups = scores.inputs, math.prod(scores.shape[:-2])
    queries = _reordered(queries, -2, view, rows, [head, token])
    queries = reshape(queries, (groups, view.shape[head], view.shape[token], queries.shape[-1]))
    return matmul(queries, swap_last_axes(_with_batch(swap_last_axes(keys), (groups, 1)))), order


def _with_batch(x: Node, batch: Shape) -> Node:
    return reshape(x, (*batch, *x.shape[-2:]))


def rows_after_values(node: Node) -> Node | None:
    """What only reorders the rows of a softmax is done after the values have been weighted."""
    if not _is_batched(node):
        return None
    (weights, values), moves, groups = node.inputs, [], math.prod(node.shape[:-2])
    while _reorders_rows(weights, groups):
        moves.append(weights)
        weights = weights.inputs[0]
    if not moves or weights.op != "softmax" or not 2 < weights.rank <= 4:
        return None
    batches = (weights.shape[:-2], (*weights.shape[:-3], 1))
    if (batch := next((shape for shape in batches if math.prod(shape) == groups), None)) is None:
        return None
    result = matmul(weights, _with_batch(values, batch))
    for move in reversed(moves):
        result = move.on(result, shape=(*move.shape[:-1], node.shape[-1]))
    return result


def _reorders_rows(node: Node, groups: int) -> bool:
    """Whether each row stays whole, and within its own of this many equal groups."""
    if node.op == "reshape":
        return node.shape[-1:] == node.inputs[0].shape[-1:]
    if node.op != "transpose":
        return False
    moved = [axis for axis, source in enumerate(node.attrs["order"]) if source != axis]
    return moved[-1] < node.rank - 1 and math.prod(node.shape[: moved[0]]) % groups == 0
