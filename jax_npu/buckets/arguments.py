"""Pads a call's arguments, and cuts its results.

All of this is NumPy's work on the host, since XLA would compile a pad or a slice anew for each length.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_npu.buckets.padding import Bucket
from jax_npu.buckets.sizes import Shape, value_of


def padded(x: Any, shape: tuple[int, ...]) -> Any:
    """Repeats the last entry of each axis. Unlike zeros, copies of real entries make no NaN and no new range."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape, weak_type=False)
    if x.shape == shape and not getattr(x, "weak_type", False):
        return x
    values = _on_the_host(x)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        values = values.take(np.arange(new), axis, mode="clip") if old != new else values
    return _like(x, values)


def cut(x: jax.Array, shape: Shape, bucket: Bucket, sizes: Mapping[str, int]) -> jax.Array:
    """The real entries of a result that has this symbolic shape."""
    # A merged axis, such as `b * t`, may have padding after each row of t. It is split into its factors to be cut.
    groups = [[value_of(size, sizes) for size in bucket.factors([length])] for length in shape]
    if (true_shape := tuple(map(math.prod, groups))) == x.shape:
        return x
    values = _on_the_host(x)
    words = values.shape[x.ndim :]  # The data of random keys has a further axis.
    split = values.reshape(*bucket.capacities(bucket.factors(shape)), *words)
    real = split[tuple(slice(length) for group in groups for length in group)]
    return _like(x, real.reshape(*true_shape, *words))


def _on_the_host(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _has_keys(x) else x)


def _like(x: Any, values: np.ndarray) -> Any:
    """The values on x's device, and with its kind of random keys. For a NumPy array, they stay as they are."""
    if not isinstance(x, jax.Array):
        return values
    placed = jax.device_put(values, x.sharding if x.committed else None)
    return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(x)) if _has_keys(x) else placed


def _has_keys(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
