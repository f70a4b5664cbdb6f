"""Reshapes, and the primitives whose values follow from a flat index."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_npu.buckets.padding import Bucket, Padding, take
from jax_npu.buckets.rules.table import Op, Unpaddable, rule
from jax_npu.buckets.sizes import Shape, Size, is_symbolic


def merges_of(op: Op, bucket: Bucket) -> Iterator[tuple[Size, Shape]]:
    """Each merged length that could keep padding between its real entries, with its factors: `b * t` and (b, t)."""
    if op.name == "reshape":
        for old, new in _groups(_as_read(op), op.results[0]):
            has_room = len(new) == 1 and bucket.capacity(new[0]) == math.prod(bucket.capacities(old))
            if has_room and len(old) > 1 and any(map(is_symbolic, bucket.factors(old)[1:])):
                yield new[0], old


@rule("reshape")
def reshape(op: Op, x: jax.Array) -> jax.Array:
    bucket, order = op.padding.bucket, op.params["dimensions"]
    x = x if order is None else lax.transpose(x, order)
    if not x.size:
        return jnp.zeros_like(x, shape=bucket.capacities(op.results[0]))
    groups = [(bucket.factors(old), bucket.factors(new)) for old, new in _groups(_as_read(op), op.results[0])]
    if any(_runs(old, bucket) != _runs(new, bucket) for old, new in groups):
        x = x.reshape([math.prod(bucket.capacities(old)) for old, _ in groups])
        for axis, (old, new) in enumerate(groups):
            x = _regrouped(x, axis, old, new, op.padding)
    return lax.reshape(x, bucket.capacities(op.results[0]))


@rule("iota")
def iota(op: Op) -> jax.Array:
    bucket, shape, axis = op.padding.bucket, op.params["shape"], op.params["dimension"]
    if shape[axis] not in bucket.merged:
        return op.bind()
    positions = op.padding.positions(bucket.factors([shape[axis]])).astype(op.params["dtype"])
    return lax.broadcast_in_dim(positions, bucket.capacities(shape), [axis])


@rule("random_bits random_split")
def random(op: Op, keys: jax.Array) -> Any:
    """Threefry makes each number from the key and its flat index alone, so a longer draw begins with the shorter."""
    bucket, shape = op.padding.bucket, op.params["shape"]
    varies, is_by_index = any(map(is_symbolic, shape)), jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if "threefry2x32" not in str(jax.random.key_impl(keys)) or (varies and not is_by_index):
        raise Unpaddable("only JAX's default generator gives the same numbers for a larger shape")
    if not varies:
        return op.bind(keys)
    if op.params.get("order") is not None:
        raise Unpaddable("its numbers must be drawn in the order of the axes")

    def shaped(flat: jax.Array) -> jax.Array:
        flat = _regrouped(flat, keys.ndim, (math.prod(shape),), bucket.factors(shape), op.padding)
        return flat.reshape(bucket.capacities(op.results[0]))

    return jax.tree.map(shaped, op.bind(keys, shape=(bucket.capacity(math.prod(shape)),)))  # The result may be a list.


def _as_read(op: Op) -> Shape:
    """The shape of a reshape's operand, after the transpose that its `dimensions` may ask for."""
    return tuple(op.shapes[0][axis] for axis in op.params["dimensions"] or range(len(op.shapes[0])))


def _groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest groups of axes that have equal products: (b, t, 8) to (b * t, 2, 4) has two."""
    old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
    ends = {product: j + 1 for j, product in enumerate(accumulate(new[:-1], mul))}
    cuts = [(i + 1, ends[product]) for i, product in enumerate(accumulate(old[:-1], mul)) if product in ends]
    return [(old[i:k], new[j:m]) for (i, j), (k, m) in pairwise([(0, 0), *cuts, (len(old), len(new))])]


def _runs(factors: Shape, bucket: Bucket) -> list[tuple[Size, int]]:
    """The length and the capacity of each varying factor, times the fixed ones after it.

    Shapes with equal runs have their padding in the same places: (t, 2, 4) and (t, 8) both end in (8 * t, 8 * limit).
    """
    runs = [(1, 1)]
    for size in factors:
        if bucket.varies(size):
            runs.append((size, bucket.capacity(size)))
        else:
            runs[-1] = runs[-1][0] * bucket.capacity(size), runs[-1][1] * bucket.capacity(size)
    return runs


def _regrouped(x: jax.Array, axis: int, old: Shape, new: Shape, padding: Padding) -> jax.Array:
    """Moves the entries of an axis that merges the `old` lengths to where they are in one that merges the `new`."""
    if _runs(old, padding.bucket) == _runs(new, padding.bucket):
        return x
    rest, stride = padding.positions(new or (1,)), 1
    indices: Any = 0
    for size in reversed(old[1:]):
        rest, digit = jnp.divmod(rest, padding.true(size))
        indices, stride = indices + digit * stride, stride * padding.bucket.capacity(size)
    return take(x, indices + rest * stride, axis)
