"""Lets attention read only the first rows of a KV cache, for calls whose mask hides all later ones.

Attention's keys are the cache's *old rows*, from earlier calls, and then this call's new rows. The hidden old rows are
a *hole* between them, which is cut out of the keys, the values and the mask:

    concat(cache[:1024], new)  ->  concat(cache[:64], new)

Each port keeps its size, and a slice of a port costs nothing. The plugin reads the masks before it launches this graph.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import axis_groups, concat, narrow, reshape
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import with_length
from jax_npu.compiler.passes.normalise import simplify
from jax_npu.compiler.passes.recognise.attention import steps_before_values

# A mask of this value or less counts as hiding its key. That includes -10,000, the mildest mask in common use.
# Each query's mask peaks at 0, and exp(-104) is 0 in f32. So such a key has weight only if its score leads all visible
# ones by over 8,000. f16 rounds such scores to multiples of 2 or more, so no model on the device could weigh them.
HIDDEN = -(2.0**13)
_GROWTH = 4  # Each length is this many times the one before.
_FEWEST_ROWS = 64  # Fewer would save less than a hundredth of a call.
_ALIGNMENT = 16  # The NPU's matmul takes keys in sixteens, so a hole is a multiple of this long.


class Mask(NamedTuple):
    port: ops.Input
    old_rows: int  # The mask's first this many columns belong to the cache's old rows.


def masks_of(outputs: list[Node]) -> list[Mask]:
    """The masks of the attention that `cut` shortens."""
    return [*dict.fromkeys(found.mask for node in nodes_of(outputs) if (found := _as_attention(node)))]


def lengths_for(masks: Collection[Mask]) -> list[int]:
    """The numbers of old rows that are worth a model, in rising order.

    With a cache of 4096 rows, a token gets [64, 256, 1024]. A prompt's chunk of 128 gets [0, 256, 1024]: nothing below
    its own length, except for 0, which serves the first chunk.
    """
    if not masks:
        return []
    port, rows = max(masks, key=lambda mask: mask.old_rows)
    new_rows, lengths = port.shape[-1] - rows, []
    while (rows := rows // _GROWTH) >= max(_FEWEST_ROWS, new_rows):
        lengths.append(rows)
    return [0] * (new_rows > _ALIGNMENT) + lengths[::-1]


def cut(outputs: list[Node], rows: int) -> list[Node]:
    """The graph for calls in which each of its masks hides all old rows from this one on."""
    holes = {}
    for node in nodes_of(outputs):
        if (found := _as_attention(node)) and (old := found.mask.old_rows) >= rows + _ALIGNMENT:
            start = rows + (old - rows) % _ALIGNMENT if rows else 0
            holes[node] = found, range(start, old)

    copies: dict[Node, Node] = {}
    for node in nodes_of(outputs):
        copies[node] = node.on(*(copies[x] for x in node.inputs))
        if node in holes:
            (product, steps, _), hole = holes[node]
            x = _weights_without(copies[product], [copies[step] for step in steps], hole)
            copies[node] = node.on(x, _without(copies[node.inputs[1]], node.inputs[1].rank - 2, hole))
            copies[node].origin = node.origin
    return rewrite([copies[node] for node in outputs], *simplify.RULES)


class _Attention(NamedTuple):
    product: ops.Matmul  # Of the queries and the keys.
    steps: list[Node]  # The nodes from that product to the softmax's result.
    mask: Mask


def _as_attention(node: Node) -> _Attention | None:
    """Matches softmax(f(queries @ keys) + mask) @ values, where a mask from the host meets joined keys and values."""
    if not isinstance(node, ops.Matmul) or not (found := steps_before_values(node)):
        return None
    product, steps = found
    match [step for step in steps if not isinstance(step, ops.Reshape)]:
        case [*_, ops.Add(_, ops.Input() as port, True), _] if port.shape[-1:] == product.shape[-1:]:
            old_rows = _first_part(product.y, product.y.rank - 1)
            if old_rows >= _GROWTH * _FEWEST_ROWS and old_rows == _first_part(node.y, node.y.rank - 2):
                return _Attention(product, steps, Mask(port, old_rows))
    return None


def _weights_without(product: Node, steps: list[Node], hole: range) -> Node:
    """The softmax's result, computed only for the keys outside the hole."""
    queries, keys = product.inputs
    x = product.on(queries, _without(keys, keys.rank - 1, hole))
    for step in steps:
        if isinstance(step, ops.Reshape):
            x = reshape(x, (*step.shape[:-1], x.shape[-1]))
        else:
            x = step.on(x, *(_without(y, y.rank - 1, hole) for y in step.inputs[1:]))
    return x


def _axis_before(x: Node, axis: int) -> int | None:
    """The axis of x's operands that becomes `axis`. None unless a slice along it can be taken before x instead."""
    match x:
        case ops.Transpose(_, order):
            return order[axis]
        case ops.Reshape(y):
            return next((old[0] for old, new in axis_groups(y.shape, x.shape) if new == [axis] and not old[1:]), None)
        case ops.Broadcast(y) | ops.Upsample(y) if y.shape[axis] == x.shape[axis]:
            return axis
        case ops.Elementwise():
            return axis
    return None


def _first_part(x: Node, axis: int) -> int:
    """The length of `old`, if x is made from `concat([old, ...], axis)` by views and elementwise ops. Otherwise 0."""
    while (before := _axis_before(x, axis)) is not None:
        x, axis = x.inputs[0], before
    return x.parts[0].shape[axis] if isinstance(x, ops.Concat) and x.axis == axis else 0


def _without(x: Node, axis: int, hole: range) -> Node:
    """x without the indices in `hole`. The slices move to x's sources, so that nothing is computed for the hole."""
    if (length := x.shape[axis]) == 1:
        return x
    if isinstance(x, ops.Concat) and x.axis == axis and x.parts[0].shape[axis] == hole.stop:
        return concat([*([_without(x.parts[0], axis, hole)] if hole.start else []), *x.parts[1:]], axis)
    if (before := _axis_before(x, axis)) is None:
        return concat([narrow(x, axis, *span) for span in ((0, hole.start), (hole.stop, length)) if range(*span)], axis)
    operands = [_without(y, before, hole) for y in x.inputs]
    if isinstance(x, ops.ToShape):
        return replace(x, x=operands[0], dims=with_length(x.shape, axis, length - len(hole)))
    return x.on(*operands)
