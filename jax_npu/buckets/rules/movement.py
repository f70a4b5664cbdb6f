"""Primitives that move entries along an axis by amounts that follow from its length."""

from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.buckets.padding import Padding, take
from jax_npu.buckets.rules.table import Op, Unpaddable, has_symbols, lengths, rule


@rule("dim_as_value")
def size_as_a_value(op: Op) -> jax.Array:
    """With 64-bit integers, a formula such as `t**4` needs them too."""
    dtype = op.equation.outvars[0].aval.dtype
    wide = Padding(op.padding.bucket, {name: x.astype(dtype) for name, x in op.padding.values.items()})
    return jnp.asarray((op.padding if dtype == np.int32 else wide).true(op.params["dim"]), dtype)


def _resized_axes(op: Op) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(op.shapes[0], op.results[0], strict=True)) if old != new]


@rule("slice", along=lambda op: lengths(op, _resized_axes(op)))
def slice_(op: Op, x: jax.Array) -> jax.Array:
    starts, strides = op.params["start_indices"], op.params["strides"] or [1] * x.ndim
    if has_symbols(strides):
        raise Unpaddable("its strides must be fixed")
    for axis in _resized_axes(op):
        x = op.padding.window(x, axis, starts[axis], op.padding.bucket.capacity(op.results[0][axis]), strides[axis])
    return x


@rule("split", along=lambda op: lengths(op, [op.params["axis"]]))
def split(op: Op, x: jax.Array) -> Any:
    axis, sizes = op.params["axis"], op.params["sizes"]
    starts = accumulate(sizes[:-1], initial=0)
    return [op.padding.window(x, axis, *each) for each in zip(starts, op.padding.bucket.capacities(sizes), strict=True)]


@rule("concatenate", along=lambda op: lengths(op, [op.params["dimension"]]))
def concatenate(op: Op, *parts: jax.Array) -> jax.Array:
    """Joins the padded parts, and then skips the padding of all but the last."""
    padding, axis, joined = op.padding, op.params["dimension"], op.bind(*parts)
    sizes = [shape[axis] for shape in op.shapes[:-1]]
    if not any(map(padding.bucket.varies, sizes)):
        return joined
    indices = positions = padding.positions((op.results[0][axis],))
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        indices += jnp.where(positions >= padding.true(end), padding.bucket.capacity(size) - padding.true(size), 0)
    return take(joined, indices, axis)


def _padded_axes(op: Op) -> list[int]:
    return [axis for axis, config in enumerate(op.params["padding_config"]) if tuple(config) != (0, 0, 0)]


@rule("pad", along=lambda op: lengths(op, _padded_axes(op)))
def pad(op: Op, x: jax.Array, fill: jax.Array) -> jax.Array:
    bucket, config = op.padding.bucket, op.params["padding_config"]
    if has_symbols([between for _, _, between in config]):
        raise Unpaddable("its interior padding must be fixed")
    x = op.padding.filled(x, op.shapes[0], [i for i in _padded_axes(op) if bucket.capacity(config[i][1]) > 0], fill)
    for axis in _padded_axes(op):
        before, _, between = config[axis]
        x = op.padding.shifted(x, axis, before, between, bucket.capacity(op.results[0][axis]), fill)
    return x


@rule("rev", along=lambda op: lengths(op, op.params["dimensions"]))
def reverse(op: Op, x: jax.Array) -> jax.Array:
    varying = op.padding.varying(shape := op.shapes[0], op.params["dimensions"])
    for axis in varying:
        x = take(x, op.padding.true(shape[axis]) - 1 - np.arange(x.shape[axis], dtype=np.int32), axis)
    return lax.rev(x, [axis for axis in op.params["dimensions"] if axis not in varying])


@rule("tile", along=lambda op: lengths(op, _resized_axes(op)))
def tile(op: Op, x: jax.Array) -> jax.Array:
    varying = op.padding.varying(op.shapes[0], _resized_axes(op))
    for axis in varying:
        x = take(x, op.padding.positions((op.results[0][axis],)) % op.padding.true(op.shapes[0][axis]), axis)
    counts = op.padding.bucket.capacities(op.params["reps"])
    return op.bind(x, reps=tuple(1 if axis in varying else count for axis, count in enumerate(counts)))
