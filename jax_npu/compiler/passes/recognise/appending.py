"""Lets attention read the new rows of a KV cache after the old ones, so that the device never writes into the cache.

Attention does not depend on the order of its keys, as long as the values and the mask have the same order. So the host
hides the rows that were replaced, and gives their part of the mask to the appended rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import concat, constant, elementwise, for_host, reduce_max, reshape, swap_last_axes
from jax_npu.compiler.ir.graph import rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import with_length

_ALIGNMENT = 16  # The NPU's matmul takes keys in sixteens. Padding here is far cheaper than in Intel's compiler.


class _Cache(NamedTuple):
    """An updated cache as its old rows, its new ones and padding, which are yet to be joined along `axis`."""

    parts: list[Node]
    axis: int
    positions: Node  # A vector if there are several new rows. For one row it broadcasts against the cache.
    is_one_row: bool

    @property
    def has_position_per_sequence(self) -> bool:
        """Whether the members of a batch have different positions."""
        return self.is_one_row and self.positions.size > 1


def append_new_rows(node: Node, lowest: float) -> Node | None:
    """Matches softmax(queries @ keys.T + mask) @ values on updated caches. A mask of `lowest` hides a score."""
    if not isinstance(node, ops.Matmul) or isinstance(node.y, ops.Stored) or not (steps := _steps_to(node.x)):
        return None
    product = steps[0].inputs[0]
    if not isinstance(product, ops.Matmul) or product.users > 1:
        return None
    match [step for step in steps if not isinstance(step, ops.Reshape)]:
        case [*earlier, ops.Add(is_mask=True) as masked, ops.Softmax()] if not any(map(_is_mask_or_softmax, earlier)):
            pass
        case _:
            return None
    if not (keys := _as_cache(swap_last_axes(product.y))) or not (values := _as_cache(node.y)):
        return None
    if not _are_written_alike(keys, values) or (keys.has_position_per_sequence and masked.shape != product.shape):
        return None

    x: Node = ops.Matmul(product.x, swap_last_axes(concat(keys.parts, keys.axis)))
    for step in steps:
        if isinstance(step, ops.Reshape):
            x = reshape(x, (*step.shape[:-1], x.shape[-1]))
        elif step is masked:
            mask = builders.broadcast(masked.y, (*masked.y.shape[:-1], step.shape[-1]))
            x = step.on(x, for_host(_reordered(mask, keys, x.shape[-1], lowest)))
        else:
            x = step.on(x, *step.inputs[1:])
    # The NPU's matmul wants the summed axis last in both operands, so the values are joined with their rows last.
    return ops.Matmul(x, swap_last_axes(concat([*map(_rows_last, values.parts)], values.axis + 1)))


def _is_mask_or_softmax(node: Node) -> bool:
    return isinstance(node, ops.Softmax) or (isinstance(node, ops.Add) and node.is_mask)


def _steps_to(weights: Node) -> list[Node]:
    """The ops that lead to attention's weights, first to last, as far back as they keep each key in its place."""
    steps: list[Node] = []
    while weights.users <= 1 and _ignores_key_order(weights):
        steps.insert(0, weights)
        weights = weights.inputs[0]
    return steps


def _ignores_key_order(node: Node) -> bool:
    """Whether the op treats all keys alike, as a scale or a soft cap does, or else adds a mask."""
    match node:
        case ops.Reshape(x) | ops.Add(x, is_mask=True):
            return x.shape[-1:] == node.shape[-1:]
        case ops.Softmax(x, axes):
            return axes == (x.rank - 1,)
    return isinstance(node, ops.Elementwise) and all(y.shape[-1:] == (1,) for y in node.inputs[1:])


def _are_written_alike(keys: _Cache, values: _Cache) -> bool:
    """Whether both have their rows along the next to last axis, and get them at the same positions."""
    ranks = {keys.parts[0].rank, values.parts[0].rank, keys.axis + 2, values.axis + 2}
    if keys.is_one_row and keys.positions.shape[-2:] != (1, 1):  # Each feature has a position of its own.
        return False
    return len(ranks) == 1 and len(set(rewrite([keys.positions, values.positions]))) == 1


def _rows_last(x: Node) -> Node:
    """Swaps the last two axes ahead of a reshape of the others, so that a cache can be stored transposed."""
    if isinstance(x, ops.Reshape) and x.x.shape[-2:] == x.shape[-2:]:
        return reshape(swap_last_axes(x.x), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return swap_last_axes(x)


def _as_cache(node: Node) -> _Cache | None:
    """Reads a value as an updated cache, however that was then reshaped, transposed or repeated for its heads."""
    match node:
        case ops.SetRow(old, positions, new, axis) | ops.Update(old, positions, new, axis):
            spare = -(old.shape[axis] + new.shape[axis]) % _ALIGNMENT
            padding = [ops.Constant(np.zeros(with_length(old.shape, axis, spare), old.dtype))] if spare else []
            return _Cache([old, new, *padding], axis, positions, isinstance(node, ops.SetRow))
        case ops.Transpose(x, order) if cache := _as_cache(x):
            parts, axis = [builders.transpose(part, order) for part in cache.parts], order.index(cache.axis)
        case ops.Reshape(x) if cache := _as_cache(x):
            axes = next((new for old, new in builders.axis_groups(x.shape, node.shape) if old == [cache.axis]), [])
            if len(axes) != 1:
                return None
            axis = axes[0]
            parts = [reshape(part, with_length(node.shape, axis, part.shape[cache.axis])) for part in cache.parts]
        case ops.Broadcast(x) | ops.Upsample(x) if cache := _as_cache(x):
            pairs = zip(cache.positions.shape, x.shape, node.shape, strict=False) if cache.is_one_row else ()
            if x.shape[cache.axis] != node.shape[cache.axis] or any(1 < own == old < new for own, old, new in pairs):
                return None
            joined = concat(cache.parts, cache.axis)
            dims = with_length(node.shape, cache.axis, joined.shape[cache.axis])
            return _Cache([replace(node, x=joined, dims=dims)], cache.axis, cache.positions, cache.is_one_row)
        case _:
            return None
    positions = builders.move_operand(cache.positions, node) if cache.is_one_row else cache.positions
    return _Cache(parts, axis, positions, cache.is_one_row)


def _reordered(mask: Node, cache: _Cache, total: int, lowest: float) -> Node:
    """The mask for the old rows, the new rows and the padding, which have this total length."""
    last, length = mask.rank - 1, mask.shape[-1]

    def along_keys(x: Node) -> Node:
        return reshape(x, with_length((1,) * mask.rank, last, x.size))

    def hidden(where: Node, x: Node) -> Node:
        return elementwise(ops.Select, where, lowest, x)

    mask = elementwise(ops.Maximum, mask, lowest)
    if cache.is_one_row:
        position = cache.positions if cache.has_position_per_sequence else along_keys(cache.positions)
        is_replaced = elementwise(ops.Equal, along_keys(constant(np.arange(length))), position)
        new = reduce_max(elementwise(ops.Select, is_replaced, mask, lowest), (last,))
    else:
        count = cache.positions.size
        column, row = reshape(cache.positions, (count, 1)), reshape(cache.positions, (1, count))
        is_replaced = along_keys(_any_row(elementwise(ops.Equal, column, constant(np.arange(length)[None]))))
        # If a scatter names a position twice, only its last row is kept.
        is_later = elementwise(ops.Greater, constant(np.arange(count)[:, None]), constant(np.arange(count)[None]))
        is_overwritten = _any_row(elementwise(ops.LogicalAnd, elementwise(ops.Equal, column, row), is_later))
        new = hidden(along_keys(is_overwritten), ops.Take(mask, cache.positions, last))
    padding = constant(np.broadcast_to(lowest, with_length(new.shape, last, total - length - new.shape[-1])))
    return concat([hidden(is_replaced, mask), new, padding], last)


def _any_row(flags: Node) -> Node:
    return elementwise(ops.Greater, reduce_max(elementwise(ops.ToFloat, flags), (0,)), 0)
