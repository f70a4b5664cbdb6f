"""Names the ops that must move to the host so that the device no longer holds some value."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import FLOATS, HALF_MAX, HALF_TINY
from jax_npu.runtime.bundle import Region


class Cause(enum.Enum):
    PROGRAM = enum.auto()  # Its values do not suit half precision. Other weights or data may.
    DEVICE = enum.auto()  # The device failed, which may soon pass.
    MEMORY = enum.auto()  # The host had no room for a copy of an input or a weight. No op is at fault.
    UNFIT = enum.auto()  # The device computes the ops wrongly or too slowly, and will with any weights.


@dataclass(frozen=True)
class Finding:
    where: Op
    reason: str
    ops: tuple[Op, ...]  # The ops to move to the host if the failure keeps happening.
    cause: Cause = Cause.PROGRAM

    @property
    def blames_a_dot(self) -> bool:
        return any(op.is_dot for op in self.ops)


def why_unsafe(magnitude: float) -> str | None:
    if np.isnan(magnitude):
        return "a value is NaN"
    if magnitude >= HALF_MAX:
        return f"a value of {magnitude:.3g} is beyond half precision"
    # If the largest value is below 8 * HALF_TINY, most of the tensor's other values have lost their digits.
    return f"a value of {magnitude:.3g} is too small for half precision" if 0 < magnitude < 8 * HALF_TINY else None


class Blame:
    """Finds the ops to blame when a region's arguments show the fault. Those are its operands, then its weights."""

    def __init__(self, ops: Sequence[Op], region: Region) -> None:
        """`ops` are the program's, by number."""
        original, inputs = region.original, len(region.interface.inputs)
        self.ops, self.arguments = ops, [*original.operands, *original.weights]
        self.dots = [ops[number] for number in original.ops if ops[number].is_dot]
        self.conditions = range(inputs, inputs + len(region.interface.conditions))
        residents = {index for copy in region.interface.weights for index in copy.arguments}
        weights = enumerate(original.weights, len(original.operands))
        self.ports = [
            *range(inputs),
            *(at for at, weight in weights if weight.op is not None and ops[weight.op].index in residents),
        ]

    def whole_region(self, reason: str, cause: Cause = Cause.PROGRAM) -> Finding:
        return Finding(self.dots[0], reason, tuple(self.dots), cause)

    def broken_conditions(self, values: Sequence[np.ndarray]) -> Finding:
        return self._readers((at for at in self.conditions if not values[at].all()), "an index is out of range")

    def unsafe_inputs(self, values: Sequence[np.ndarray], limit: float) -> Finding:
        largest = {
            at: float(np.abs(values[at].astype(np.float32)).max()) for at in self.ports if values[at].dtype in FLOATS
        }
        if np.isnan(list(largest.values())).any():  # No op is at fault.
            return Finding(self.dots[0], "an input has NaN, or a mask has a row of nothing but -inf", ())
        unsafe = [at for at in largest if largest[at] >= limit] or [at for at in largest if 0 < largest[at] < HALF_TINY]
        if not unsafe:
            return self.whole_region("a part of a weight is beyond the range of half precision")
        return self._readers(unsafe, str(why_unsafe(largest[unsafe[0]])))

    def _readers(self, places: Iterable[int], reason: str) -> Finding:
        """Blames the ops that read these arguments, since the device must not hold them at all."""
        ops = tuple(dict.fromkeys(self.ops[number] for at in places for number in self.arguments[at].readers))
        return Finding(ops[0], reason, ops) if ops else self.whole_region(reason)
