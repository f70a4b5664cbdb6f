"""The one rule by which a result of the device is compared with the host's. docs/checks.md describes it.

Most functions here take matrices with one row for each sample.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from jax_npu.compiler.ir.types import F32, HALF_MAX, HALF_WHOLE

_MANY_RESULTS = 8
_NEAR_ZERO = 0.01  # No sample counts as smaller than this fraction of the largest sample's norm.


def as_samples(value: np.ndarray, axis: int | None) -> np.ndarray:
    """The value as a matrix with a row for each sample. With no axis, the whole value is one sample."""
    value = value.astype(np.float32, copy=False)
    return value.reshape(1, -1) if axis is None else np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)


def norms(samples: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", samples, samples, dtype=np.float64))


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The Euclidean norm of each sample's error. It is infinite if either side has a value that is not finite."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(norms(actual - expected), nan=np.inf, posinf=np.inf)


def sizes(expected: np.ndarray) -> np.ndarray:
    """What each sample's error is measured against: its own norm, or the upper quartile of all if that is larger."""
    own = norms(np.nan_to_num(expected, posinf=0, neginf=0))
    if not own.any():
        return own
    return np.maximum(own, max(np.quantile(own[own > 0], 0.75, method="higher"), _NEAR_ZERO * own.max()))


def sizes_together(results: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The `sizes` of each result. Many results of one shape, such as one for each layer, are neighbours."""
    found = [sizes(value) for value in results]
    for shape, count in Counter(value.shape for value in results).items():
        if count >= _MANY_RESULTS:
            alike = [number for number, value in enumerate(results) if value.shape == shape]
            together = sizes(np.concatenate([found[number] for number in alike])[:, None])
            for number, part in zip(alike, np.split(together, count), strict=True):
                found[number] = part
    return found


def worst_ratio(actual: np.ndarray, expected: np.ndarray, allowed: np.ndarray) -> float:
    """The largest ratio of a sample's error to its allowed error. The results agree if it is at most 1."""
    errors = distances(actual, expected)
    with np.errstate(all="ignore"):
        return float(np.where(errors > 0, errors / allowed, 0).max())


def miscounts(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether a result that is all whole numbers in f32 has lost any that are too large for f16 to count to."""
    # Beyond f16's range, as a scaled gradient may be, an f32 is whole by chance.
    is_large = (np.abs(expected) > HALF_WHOLE) & (np.abs(expected) <= HALF_MAX)
    if expected.dtype != F32 or not is_large.any() or (expected != np.round(expected)).any():
        return False
    return bool((actual.reshape(expected.shape) != expected)[is_large].any())


def relative_error(actual: np.ndarray, expected: np.ndarray, axis: int | None = None) -> float:
    """The relative error of the worst sample along `axis`, for values of any shape."""
    actual, expected = as_samples(actual, axis), as_samples(expected, axis)
    return worst_ratio(actual, expected, sizes(expected))
