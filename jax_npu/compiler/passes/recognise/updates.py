"""Takes the update of a KV cache out of the dot that reads it.

Writing one row means copying the whole cache, on the slow cores. The dot can as well read the old cache, and have its
much smaller result, or its other operand, corrected for the new row.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, concat, elementwise, for_host, multiply, reshape, subtract, swap_last_axes
from jax_npu.compiler.ir.graph import rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, with_length

_ALIGNMENT = 16  # The NPU's matmul takes keys in sixteens. Padding here is far cheaper than in Intel's compiler.


class Cache(NamedTuple):
    """An updated cache as its old rows, its new ones and any padding, which are to be joined along `axis`."""

    parts: list[Node]  # If the cache is repeated for several heads, they are joined already, into one part.
    axis: int
    positions: Node  # A vector if there are several new rows. For one row it broadcasts against the cache.
    is_one_row: bool

    @property
    def has_position_per_sequence(self) -> bool:
        """Whether the members of a batch have different positions."""
        return self.is_one_row and self.positions.size > 1

    def is_like(self, other: "Cache") -> bool:
        """Whether both get their new rows at the same positions."""
        return self.is_one_row == other.is_one_row and len(set(rewrite([self.positions, other.positions]))) == 1


def as_cache(node: Node) -> Cache | None:
    """Reads a value as an updated cache, however that was then reshaped, transposed or repeated for its heads."""
    match node:
        case ops.SetRow(old, positions, new, axis) | ops.Update(old, positions, new, axis):
            spare = -(old.shape[axis] + new.shape[axis]) % _ALIGNMENT
            padding = [ops.Constant(np.zeros(with_length(old.shape, axis, spare), old.dtype))] if spare else []
            return Cache([old, new, *padding], axis, positions, isinstance(node, ops.SetRow))
        case ops.Transpose(x, order) if cache := as_cache(x):
            parts, axis = [builders.transpose(part, order) for part in cache.parts], order.index(cache.axis)
        case ops.Reshape(x) if cache := as_cache(x):
            axes = next((new for old, new in builders.axis_groups(x.shape, node.shape) if old == [cache.axis]), [])
            if len(axes) != 1:
                return None
            axis = axes[0]
            parts = [reshape(part, with_length(node.shape, axis, part.shape[cache.axis])) for part in cache.parts]
        case ops.Broadcast(x) | ops.Upsample(x) if cache := as_cache(x):
            pairs = zip(cache.positions.shape, x.shape, node.shape, strict=False) if cache.is_one_row else ()
            if x.shape[cache.axis] != node.shape[cache.axis] or any(1 < own == old < new for own, old, new in pairs):
                return None
            joined = concat(cache.parts, cache.axis)
            dims = with_length(node.shape, cache.axis, joined.shape[cache.axis])
            return Cache([replace(node, x=joined, dims=dims)], cache.axis, cache.positions, cache.is_one_row)
        case ops.Multiply(x, y) if (cache := as_cache(x)) and (scales := as_cache(y)):
            # An int8 cache times the scales of its rows: the old rows have the old scales, and the new rows the new.
            lengths = [[part.shape[each.axis] for part in each.parts] for each in (cache, scales)]
            if x.rank != y.rank or cache.axis != scales.axis or lengths[0] != lengths[1] or not cache.is_like(scales):
                return None
            return cache._replace(parts=[*map(multiply, cache.parts, scales.parts)])
        case _:
            return None
    positions = builders.move_operand(cache.positions, node) if cache.is_one_row else cache.positions
    return Cache(parts, axis, positions, cache.is_one_row)


def scale_after_dot(node: Node) -> Node | None:
    """Turns `x @ (cache * number)` into `(x @ cache) * number`, so that the dot reads the cache itself."""
    if isinstance(node, ops.Matmul):
        for side, operand in enumerate(node.inputs):
            if found := _as_scaled_cache(operand):
                operands = found[0], node.inputs[1 - side]
                return multiply(node.on(*(operands[::-1] if side else operands)), found[1])
    return None


def _as_scaled_cache(node: Node) -> tuple[Node, float] | None:
    match node:
        case ops.Multiply(x, ops.Constant(scalar=float(scale))) if x.shape == node.shape and as_cache(x):
            return x, scale
        case ops.Divide(x, ops.Constant(scalar=float(scale))) if scale and x.shape == node.shape and as_cache(x):
            return x, 1 / scale
        case ops.Reshape(x) | ops.Transpose(x) | ops.Broadcast(x) | ops.Upsample(x) if found := _as_scaled_cache(x):
            return node.on(found[0]), found[1]
    return None


def is_at(position: Node, axis: int, length: int) -> Node:
    """Booleans along `axis`, which are true at the position."""
    places = builders.constant(np.arange(length).reshape(with_length((1,) * position.rank, axis, length)), I32)
    return elementwise(ops.Equal, places, position)


def _here_and_elsewhere(position: Node, axis: int, length: int) -> tuple[Node, Node]:
    """A mask along `axis` that is 1 at the position, and one that is 1 elsewhere. The host computes both."""
    here = elementwise(ops.ToFloat, is_at(position, axis, length))
    return for_host(here), for_host(subtract(1, here))


def out_of_dot(node: Node) -> Node | None:
    """Lets a matmul read the old cache, on either side, and corrects it for the new row."""
    if not isinstance(node, ops.Matmul):
        return None
    x, y = (builders.with_rank(operand, node.rank) for operand in node.inputs)
    if corrected := _with_old_cache(x, y):
        return corrected
    return (corrected := _with_old_cache(swap_last_axes(y), swap_last_axes(x))) and swap_last_axes(corrected)


def _with_old_cache(x: Node, cache: Node) -> Node | None:
    match as_cache(cache):
        case Cache([old, row, *_], axis, position, True) if axis >= old.rank - 2 and position.shape[-2:] == (1, 1):
            here, elsewhere = _here_and_elsewhere(position, x.rank - 1, old.shape[axis])
            if axis == old.rank - 1:  # A new key gives one column of the result.
                return add(multiply(ops.Matmul(x, old), elsewhere), multiply(ops.Matmul(x, row), here))
            weight_of_row = ops.ReduceSum(multiply(x, here), (x.rank - 1,))
            return add(ops.Matmul(multiply(x, elsewhere), old), multiply(weight_of_row, row))
    return None


def as_blend(node: Node) -> Node | None:
    """Writes an update that no dot reads as a blend of the old values and the new row."""
    match node:
        case ops.SetRow(old, position, row, axis):
            here, elsewhere = _here_and_elsewhere(position, axis, old.shape[axis])
            return add(multiply(old, elsewhere), multiply(row, here))
    return None
