"""Lets attention read the new rows of a KV cache after the old ones, so that the device never writes into the cache.

Attention does not depend on the order of its keys, as long as the values and the mask have the same order. So the host
hides the rows that were replaced, and gives their part of the mask to the appended rows.
"""

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import concat, constant, elementwise, for_host, reduce_max, reshape, swap_last_axes
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, with_length
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand
from jax_npu.compiler.passes.recognise.attention import steps_before_values
from jax_npu.compiler.passes.recognise.updates import Cache, as_cache


def append_new_rows(node: Node, lowest: float) -> Node | None:
    """Matches softmax(queries @ keys.T + mask) @ values on updated caches. A mask of `lowest` hides a score."""
    if not isinstance(node, ops.Matmul) or not (found := steps_before_values(node)):
        return None
    product, steps = found
    match [step for step in steps if not isinstance(step, ops.Reshape)]:
        case [*earlier, ops.Add(is_mask=True) as masked, _] if all(map(_can_follow_keys, earlier)):
            by_key = [masked, *filter(_zeroes_keys, earlier)]
        case _:
            return None
    if not (keys := as_cache(swap_last_axes(product.y))) or not (values := as_cache(node.y)):
        return None
    is_regrouped = any(step.shape != product.shape for step in by_key)
    if not _are_written_alike(keys, values) or (keys.has_position_per_sequence and is_regrouped):
        return None

    x: Node = ops.Matmul(product.x, swap_last_axes(concat(keys.parts, keys.axis)))
    for step in steps:
        if isinstance(step, ops.Reshape):
            x = reshape(x, (*step.shape[:-1], x.shape[-1]))
        elif step in by_key:
            mask = builders.broadcast(step.inputs[1], (*step.inputs[1].shape[:-1], step.shape[-1]))
            x = step.on(x, for_host(_reordered(mask, keys, x.shape[-1], lowest if step is masked else 0)))
        else:
            x = step.on(x, *step.inputs[1:])
    # The NPU's matmul wants the summed axis last in both operands, so the values are joined with their rows last.
    return ops.Matmul(x, swap_last_axes(concat([*map(_rows_last, values.parts)], values.axis + 1)))


def _can_follow_keys(step: Node) -> bool:
    return _treats_keys_alike(step) or _zeroes_keys(step)


def _zeroes_keys(step: Node) -> bool:
    """Whether the step multiplies the scores by a mask of 0 and 1, as in `scores * seen - 1e10 * (1 - seen)`."""
    is_by_flags = isinstance(step, ops.Multiply) and isinstance(builders.unviewed(step.y), ops.ToFloat)
    return is_by_flags and step.inputs[1].shape[-1] > 1 and is_known_beforehand(step.inputs[1])


def _treats_keys_alike(step: Node) -> bool:
    """Whether an elementwise op on the scores does the same for each key, as a scale or a soft cap does."""
    return not (isinstance(step, ops.Add) and step.is_mask) and all(y.shape[-1:] == (1,) for y in step.inputs[1:])


def _are_written_alike(keys: Cache, values: Cache) -> bool:
    """Whether both have their rows along the next to last axis, and get them at the same positions."""
    ranks = {keys.parts[0].rank, values.parts[0].rank, keys.axis + 2, values.axis + 2}
    if keys.is_one_row and keys.positions.shape[-2:] != (1, 1):  # Each feature has a position of its own.
        return False
    return len(ranks) == 1 and keys.is_like(values)


def _rows_last(x: Node) -> Node:
    """Swaps the last two axes ahead of a reshape of the others, so that a cache can be stored transposed."""
    if isinstance(x, ops.Reshape) and x.x.shape[-2:] == x.shape[-2:]:
        return reshape(swap_last_axes(x.x), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return swap_last_axes(x)


def _reordered(mask: Node, cache: Cache, total: int, lowest: float) -> Node:
    """The mask for the old rows, the new rows and the padding, which have this total length."""
    last, length = mask.rank - 1, mask.shape[-1]

    def along_keys(x: Node) -> Node:
        return reshape(x, with_length((1,) * mask.rank, last, x.size))

    def hidden(where: Node, x: Node) -> Node:
        return elementwise(ops.Select, where, lowest, x)

    mask = elementwise(ops.Maximum, mask, lowest)
    if cache.is_one_row:
        position = cache.positions if cache.has_position_per_sequence else along_keys(cache.positions)
        is_replaced = elementwise(ops.Equal, along_keys(constant(np.arange(length), I32)), position)
        new = reduce_max(elementwise(ops.Select, is_replaced, mask, lowest), (last,))
    else:
        count = cache.positions.size
        column, row = reshape(cache.positions, (count, 1)), reshape(cache.positions, (1, count))
        is_replaced = along_keys(_any_row(elementwise(ops.Equal, column, constant(np.arange(length)[None], I32))))
        # If a scatter names a position twice, only its last row is kept.
        is_later = elementwise(ops.Greater, constant(np.arange(count)[:, None]), constant(np.arange(count)[None]))
        is_overwritten = _any_row(elementwise(ops.LogicalAnd, elementwise(ops.Equal, column, row), is_later))
        new = hidden(along_keys(is_overwritten), ops.Take(mask, cache.positions, last))
    padding = constant(np.broadcast_to(lowest, with_length(new.shape, last, total - length - new.shape[-1])))
    return concat([hidden(is_replaced, mask), new, padding], last)


def _any_row(flags: Node) -> Node:
    return elementwise(ops.Greater, reduce_max(elementwise(ops.ToFloat, flags), (0,)), 0)
