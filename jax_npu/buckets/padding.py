"""What a rule knows of the padding in one bucket, and its tools to hide it or to move around it.

An axis of symbolic length has room for that length's greatest value, its *capacity*. Its real entries come first,
unless it merges axes, its *factors*. Then it may have *gaps*: with t = 2 padded to 3, `b * t` is `a b _ c d _`.
Padding may hold anything, NaN too.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.buckets.sizes import Shape, Size, bounds_of, is_symbolic, value_of


@dataclass(frozen=True)
class Bucket:
    limits: Mapping[str, int]  # Each variable is from 1 to this.
    merged: dict[Size, Shape] = field(default_factory=dict)  # The factors of each length that has gaps.
    masked: set[Shape] = field(default_factory=set)  # The last two lengths of each possible attention mask.
    terms: dict[Any, int] = field(default_factory=dict)  # For a sum's result in the jaxpr: its padded count of terms.
    counts: set[Any] = field(default_factory=set)  # The jaxpr's values that are a size, as a mean's divisor is.

    def bounds(self, size: Size) -> tuple[int, int]:
        return bounds_of(size, self.limits)

    def capacity(self, size: Size) -> int:
        return self.bounds(size)[1]

    def capacities(self, shape: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.capacity, shape))

    def varies(self, size: Size) -> bool:
        return is_symbolic(size) and len(set(self.bounds(size))) > 1

    def factors(self, shape: Iterable[Size]) -> Shape:
        return tuple(x for size in shape for x in (self.factors(self.merged[size]) if size in self.merged else [size]))


class Padding:
    """A bucket, with the true size of each variable as a traced scalar in `values`.

    It caches tracers, so a loop's body or a branch needs a `Padding` of its own.
    """

    def __init__(self, bucket: Bucket, values: Mapping[str, jax.Array]) -> None:
        self.bucket, self.values = bucket, values
        self._true: dict[Size, Any] = {}
        # By the id of an array: that array, which keeps the id in use, and what `twin_of` returns.
        self._twins: dict[int, tuple[jax.Array, int, float, jax.Array]] = {}

    def true(self, size: Size) -> Any:
        """The size in this call: a scalar, or an int if the whole bucket has the same."""
        if not self.bucket.varies(size):
            return self.bucket.capacity(size)
        if size not in self._true:
            self._true[size] = value_of(size, self.values, jnp.maximum, jnp.minimum)
        return self._true[size]

    def positions(self, factors: Shape) -> Any:
        """For each entry of an axis that merges these, its index in the unpadded array."""
        positions: Any = jnp.arange(self.bucket.capacity(factors[0]), dtype=np.int32)
        for size in factors[1:]:
            positions = (positions[:, None] * self.true(size) + self.positions((size,))).ravel()
        return positions

    def is_real(self, shape: Shape, axes: Iterable[int]) -> jax.Array:
        """False at the padding of these axes. All other axes have a length of 1."""
        masks = []
        for axis in axes:
            factors = self.bucket.factors([shape[axis]])
            mask = self.positions(factors[:1]) < self.true(factors[0])
            for size in factors[1:]:
                mask = (mask[:, None] & (self.positions((size,)) < self.true(size))).ravel()
            masks.append(lax.expand_dims(mask, [other for other in range(len(shape)) if other != axis]))
        return math.prod(masks[1:], start=masks[0])

    def varying(self, shape: Shape, axes: Iterable[int]) -> list[int]:
        return [axis for axis in axes if self.bucket.varies(shape[axis])]

    def filled(self, x: jax.Array, shape: Shape, axes: Iterable[int], fill: Any) -> jax.Array:
        """x, of this symbolic shape, with `fill` as the padding of these axes."""
        if not (axes := self.varying(shape, axes)):
            return x
        if (twin := self.twin_of(x)) and isinstance(fill, int | float) and ([twin[0]], twin[1]) == (axes, fill):
            return twin[2]
        return jnp.where(self.is_real(shape, axes), x, jnp.asarray(fill, x.dtype))

    def twin_of(self, x: jax.Array) -> tuple[int, float, jax.Array] | None:
        """`(axis, fill, twin)`, if `twin` is known to be x with `fill` as that axis's padding. It saves a select."""
        return self._twins[id(x)][1:] if id(x) in self._twins else None

    def note_twin(self, x: jax.Array, axis: int, fill: float, twin: jax.Array) -> None:
        self._twins[id(x)] = x, axis, fill, twin

    def window(self, x: jax.Array, axis: int, start: Size, count: int, stride: int = 1) -> jax.Array:
        """`x[start::stride][:count]` along the axis. Past x's end it repeats the last entry."""
        span = max((count - 1) * stride + 1, 0)
        if self.bucket.capacity(start) + span > x.shape[axis]:
            return take(x, self.true(start) + stride * np.arange(count, dtype=np.int32), axis)
        if self.bucket.varies(start):
            x, start = lax.dynamic_slice_in_dim(x, self.true(start), span, axis, allow_negative_indices=False), 0
        return lax.slice_in_dim(x, self.true(start), self.true(start) + span, stride, axis)

    def shifted(self, x: jax.Array, axis: int, before: Size, between: int, count: int, fill: Any) -> jax.Array:
        """Pads the axis with `fill`, to `count` entries. With before=2, between=1, count=6, `a b` is `_ _ a _ b _`."""
        least, most = self.bucket.bounds(before)
        dilated = max((x.shape[axis] - 1) * (between + 1) + 1, 0)
        config = [(0, 0, 0)] * x.ndim
        config[axis] = most, count - least - dilated, between
        return self.window(lax.pad(x, jnp.asarray(fill, x.dtype), config), axis, most - before, count)


def take(x: jax.Array, indices: Any, axis: int) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")


def resized(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cuts x to the shape, or extends it with zeros."""
    if (kept := tuple(map(min, np.shape(x), shape))) != np.shape(x):
        x = lax.slice(x, [0] * len(kept), kept)
    if kept == tuple(shape):
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, kept, strict=True)])


def identity_of(operation: str, dtype: Any) -> Any:
    """The value that an operation, such as "max", ignores."""
    if operation == "and":
        return ~np.int8(0)  # Cast to any type, it has all bits set.
    if operation not in ("max", "min"):
        return {"sum": 0, "add": 0, "sub": 0, "or": 0, "xor": 0, "prod": 1, "mul": 1}[operation]
    if jnp.issubdtype(dtype, jnp.inexact):
        has_infinity = np.isinf(np.array(math.inf, dtype))  # Most float8 types have none.
        largest = math.inf if has_infinity else float(jnp.finfo(dtype).max)
        return -largest if operation == "max" else largest
    low, high = (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.array(low if operation == "max" else high, dtype)
