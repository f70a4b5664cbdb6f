"""Primitives that take indices. XLA clamps or drops an index by the array's end, which must be the true end."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import GatherScatterMode

from jax_npu.buckets.padding import Padding, identity_of, resized
from jax_npu.buckets.rules.table import Op, Unpaddable, rule
from jax_npu.buckets.sizes import Shape, Size, is_symbolic

_IN_ANY_ORDER = {"indices_are_sorted": False, "unique_indices": False}  # Padded indices may repeat, in any order.


def _window_of(op: Op) -> Shape:
    """The shape of what one index reads or writes. A batching axis gets its full length, as it is not indexed."""
    if op.name in ("dynamic_slice", "dynamic_update_slice"):
        return op.params["slice_sizes"] if op.name == "dynamic_slice" else op.shapes[1]
    numbers, shape = op.params["dimension_numbers"], op.shapes[0]
    if op.name == "gather":
        window = op.params["slice_sizes"]
    else:
        sizes = (op.shapes[2][axis] for axis in numbers.update_window_dims)
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window = [1 if axis in single else next(sizes) for axis in range(len(shape))]
    return tuple(shape[axis] if axis in numbers.operand_batching_dims else size for axis, size in enumerate(window))


def _partial_axes(op: Op) -> list[int]:
    """The operand's axes of which one index reads or writes only a part."""
    return [
        axis for axis, (length, size) in enumerate(zip(op.shapes[0], _window_of(op), strict=True)) if length != size
    ]


def _indexed_lengths(op: Op) -> list[Size]:
    return [shape[axis] for axis in _partial_axes(op) for shape in (op.shapes[0], _window_of(op))]


def _with_room(op: Op, x: jax.Array) -> jax.Array:
    """Extends the operand, so that a padded window fits wherever a true one can start."""
    capacity = op.padding.bucket.capacity
    ends = [capacity(length - size) + capacity(size) for length, size in zip(op.shapes[0], _window_of(op), strict=True)]
    return resized(x, list(map(max, x.shape, ends)))


def _last_start(op: Op, axis: int, dtype: Any) -> jax.Array:
    last = op.padding.true(op.shapes[0][axis] - _window_of(op)[axis])
    return jnp.asarray(jnp.minimum(last, min(jnp.iinfo(dtype).max, 2**31 - 1)), dtype)


def _ends_vary(op: Op, axes: Sequence[int]) -> bool:
    return any(
        is_symbolic(shape[i]) for i in axes if i in _partial_axes(op) for shape in (op.shapes[0], _window_of(op))
    )


def _clamped(op: Op, starts: Sequence[jax.Array]) -> list[jax.Array]:
    return [lax.min(x, _last_start(op, i, x.dtype)) if _ends_vary(op, [i]) else x for i, x in enumerate(starts)]


@rule("dynamic_slice", along=_indexed_lengths)
def dynamic_slice(op: Op, x: jax.Array, *starts: jax.Array) -> jax.Array:
    return op.bind(_with_room(op, x), *_clamped(op, starts))


@rule("dynamic_update_slice", along=_indexed_lengths)
def dynamic_update_slice(op: Op, x: jax.Array, update: jax.Array, *indices: jax.Array) -> jax.Array:
    x, starts = _with_room(op, x), _clamped(op, indices)
    if axes := op.padding.varying(op.shapes[1], _partial_axes(op)):  # The update's padding keeps the old values.
        old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
        update = jnp.where(op.padding.is_real(op.shapes[1], axes), update, old)
    return op.bind(x, update, *starts)


def _widened(indices: jax.Array) -> jax.Array:
    """At least 32 bits, so that the type can hold the index that `_outside` gives."""
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def _within_true_ends(op: Op, indices: jax.Array, axes: Sequence[int], clamps: bool) -> jax.Array:
    """Clamps each index vector, or else moves one that is past the true end past the padded end too."""
    last = jnp.stack([_last_start(op, axis, indices.dtype) for axis in axes])
    last = lax.expand_dims(last, range(indices.ndim - 1))
    return jnp.clip(indices, 0, last) if clamps else jnp.where(indices > last, _outside(indices), indices)


def _outside(indices: jax.Array) -> jax.Array:
    return jnp.asarray(2**30, indices.dtype)


def _with_index_in_padding(indices: jax.Array, shape: Shape, index: Any, padding: Padding) -> jax.Array:
    return padding.filled(indices, shape, range(len(shape) - 1), index)


@rule("gather", along=_indexed_lengths)
def gather(op: Op, x: jax.Array, indices: jax.Array) -> jax.Array:
    if _ends_vary(op, axes := op.params["dimension_numbers"].start_index_map):
        fills = op.params["mode"] == GatherScatterMode.FILL_OR_DROP
        indices = _within_true_ends(op, _widened(indices), axes, not fills)
        if fills:  # An index out of range would put NaN into the result's padding.
            indices = _with_index_in_padding(indices, op.shapes[1], 0, op.padding)
    return op.bind(_with_room(op, x), indices, **_IN_ANY_ORDER)


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max", along=_indexed_lengths)
def scatter(op: Op, x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    padding, numbers, (_, rows, shape) = op.padding, op.params["dimension_numbers"], op.shapes
    clamps, axes = op.params["mode"] == GatherScatterMode.CLIP, numbers.scatter_dims_to_operand_dims
    x, indices = _with_room(op, x), _widened(indices)
    if axes and (clamps or _ends_vary(op, axes)):
        indices = _within_true_ends(op, indices, axes, clamps)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    in_window = zip((axis for axis in range(x.ndim) if axis not in single), numbers.update_window_dims, strict=True)
    whole = [own for axis, own in in_window if axis not in _partial_axes(op)]
    changes = _IN_ANY_ORDER | {"mode": GatherScatterMode.FILL_OR_DROP}
    if op.name != "scatter":
        fill = identity_of(op.name.removeprefix("scatter-"), updates.dtype)
        updates = padding.filled(updates, shape, [i for i in range(len(shape)) if i not in whole], fill)
        return op.bind(x, indices, updates, **changes)

    # A plain write has no value that changes nothing. So padded rows are dropped, and a window's padding is undone.
    indices = _with_index_in_padding(indices, rows, _outside(indices), padding)
    written = op.bind(x, indices, updates, **changes)
    if not (partial := padding.varying(shape, [axis for axis in numbers.update_window_dims if axis not in whole])):
        return written
    if math.prod(size for i, size in enumerate(rows[:-1]) if i not in numbers.scatter_indices_batching_dims) != 1:
        raise Unpaddable("the padding of one window could overwrite another")
    is_real = jnp.broadcast_to(padding.is_real(shape, partial), updates.shape)
    return jnp.where(lax.scatter(jnp.zeros(x.shape, bool), indices, is_real, numbers, mode="drop"), written, x)
