"""Weights as narrow integers with a scale, which is how they reach the device if the program stores them so."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jax_npu.compiler.ir.types import F32, HALF_MAX, HALF_TINY, without_repeats


@dataclass(frozen=True)
class Integers:
    """(values - zero) * scale. The three arrays have one shape, and so can be rearranged like the weight itself."""

    values: np.ndarray
    zero: np.ndarray
    scale: np.ndarray
    kind: str  # One of LEVELS. `values` holds its codes.

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Integers":
        return Integers(move(self.values), move(self.zero), move(self.scale), self.kind)

    @property
    def fits_half(self) -> bool:
        """Whether f16 holds the scale, and a zero point well enough to subtract it."""
        zero, scale = (np.abs(without_repeats(part)).max() for part in (self.zero, self.scale))
        return bool(zero <= 512 and HALF_TINY <= scale <= HALF_MAX)

    def scaled(self, factor: np.ndarray) -> "Integers":
        scale = without_repeats(self.scale) * without_repeats(factor).astype(F32, copy=False)
        return replace(self, scale=np.broadcast_to(scale, self.values.shape))

    def shifted(self, amount: np.ndarray) -> "Integers":
        amount = without_repeats(amount).astype(F32, copy=False)
        steps = amount / without_repeats(self.scale)
        zero = without_repeats(self.zero) - np.where(amount == 0, 0, steps)  # A group of zeros may have a scale of 0.
        return replace(self, zero=np.broadcast_to(zero, self.values.shape))
