"""Reads the true sizes off a call's arguments, pads those, and cuts its results.

All of this is NumPy's work on the host, since XLA would compile a pad or a slice anew for each length.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jax_npu.buckets.padding import Bucket
from jax_npu.buckets.sizes import Shape, is_symbolic, value_of, variables_of

Formulas = tuple[int | str, ...]

_TRACED = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, int, float, complex)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A leaf that JAX cannot trace, such as a flag or an Equinox model's activation."""

    value: Any


def is_traced(leaf: Any, is_in_a_model: bool = False) -> bool:
    """A model's Python numbers are settings, on which it may branch, as Equinox's dropout does on a rate of 0."""
    is_a_setting = isinstance(leaf, bool) or (is_in_a_model and type(leaf) in (int, float))
    return isinstance(leaf, _TRACED) and not is_a_setting


def are_in_models(tree: Any) -> list[bool]:
    """For each leaf, whether it is part of something that can be called."""
    return [callable(part) for part in jax.tree.leaves(tree, is_leaf=callable) for _ in jax.tree.leaves(part)]


@lru_cache(4096)
def formulas_of(spec: str, shape: tuple[int, ...]) -> Formulas:
    """("t", 3) for "t, _" and (5, 3)."""
    sizes = jax.export.symbolic_shape(spec, like=shape)
    if len(sizes) != len(shape):
        raise ValueError(f"it has {len(shape)} axes")
    return tuple(str(size) if is_symbolic(size) else int(size) for size in sizes)


def solved(lengths: Sequence[tuple[str, int, str]]) -> dict[str, int]:
    """The variables' values. Takes each varying axis as its formula, its length, and its place for a message."""
    values, sources = dict[str, int](), dict[str, str]()
    for formula, length, place in sorted(lengths, key=lambda each: len(variables_of(each[0]))):
        unknown = [name for name in variables_of(formula) if name not in values]
        if len(unknown) > 1:
            raise ValueError(f"bucket cannot tell {' from '.join(unknown)} by {place}, which is {formula}")
        for name in unknown:  # Takes the formula as a * name + b.
            at_0, at_1 = (value_of(formula, values | {name: n}) for n in (0, 1))
            values[name], sources[name] = max((length - at_0) // (at_1 - at_0 or 1), 0), place
        if value_of(formula, values) != length:
            known = ", ".join(f"{x} is {values[x]} in {sources[x]}" for x in variables_of(formula) if x not in unknown)
            raise ValueError(f"{place} has length {length}, which does not fit {formula}" + (known and f": {known}"))
    return values


def padded(x: Any, shape: tuple[int, ...]) -> Any:
    """Repeats the last entry of each axis. Unlike zeros, copies of real entries make no NaN and no new range."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape, weak_type=False)
    if x.shape == shape and not getattr(x, "weak_type", False):
        return x
    values = _on_the_host(x)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        values = values.take(np.arange(new), axis, mode="clip") if old != new else values
    return _like(x, values) if isinstance(x, jax.Array) else values


def cut(x: jax.Array, shape: Shape, bucket: Bucket, sizes: Mapping[str, int]) -> jax.Array:
    """The real entries of a result that has this symbolic shape."""
    if not any(map(is_symbolic, shape)):
        return x
    groups = [[value_of(size, sizes) for size in bucket.factors([length])] for length in shape]
    if (true_shape := tuple(map(math.prod, groups))) == x.shape:
        return x
    values = _on_the_host(x)
    words = values.shape[x.ndim :]  # A random key has several.
    real = values.reshape(*bucket.capacities(bucket.factors(shape)), *words)[(*(slice(n) for g in groups for n in g),)]
    return _like(x, real.reshape(*true_shape, *words))


def _on_the_host(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _has_keys(x) else x)


def _like(x: jax.Array, values: np.ndarray) -> Any:
    """The values on x's device, and with its kind of random keys."""
    if not isinstance(x, jax.Array):
        return values
    placed = jax.device_put(values, x.sharding if x.committed else None)
    return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(x)) if _has_keys(x) else placed


def _has_keys(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
