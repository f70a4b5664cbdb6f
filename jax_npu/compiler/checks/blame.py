"""Names the ops that must move to the host so that the device no longer holds some value."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from jax_npu.compiler.hlo.locations import source_position
from jax_npu.compiler.hlo.program import Op, with_sources
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS, HALF_MAX, HALF_TINY
from jax_npu.compiler.plan.region import Region


class Cause(enum.Enum):
    PROGRAM = enum.auto()  # Its values do not suit half precision. Other weights or data may.
    DEVICE = enum.auto()  # The device failed, which may soon pass.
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


def twin_key(op: Op) -> Hashable:
    """A key that is equal for the ops that one piece of source code makes in each layer of a model."""
    position = source_position(op)
    return (op.name, op.shape, op.dtype, position) if position else op


def why_unsafe(magnitude: float) -> str | None:
    if np.isnan(magnitude):
        return "a value is NaN"
    if magnitude >= HALF_MAX:
        return f"a value of {magnitude:.3g} is beyond half precision"
    # If the largest value is below 8 * HALF_TINY, most of the tensor's other values have lost their digits.
    return f"a value of {magnitude:.3g} is too small for half precision" if 0 < magnitude < 8 * HALF_TINY else None


class Blame:
    """Finds the ops to blame when a region's operands show the fault."""

    def __init__(self, region: Region) -> None:
        self.inside, self.dots, self.assumed = set(region.ops), region.dots, region.conditions
        self.floats = [op for op in (*region.inputs, *{x.source for x in region.residents}) if op.dtype in FLOATS]
        self.readers: dict[Op, list[Op]] = defaultdict(list)
        given = self.inside.union(region.operands)
        for op in region.ops:
            for x in walk(op.inputs, lambda x: () if x in given else x.inputs):
                self.readers[x].append(op)

    def whole_region(self, reason: str, cause: Cause = Cause.PROGRAM) -> Finding:
        return Finding(self.dots[0], reason, tuple(self.dots), cause)

    def conditions(self, operands: Mapping[Op, np.ndarray]) -> Finding:
        return self.values((op for op in self.assumed if not operands[op].all()), "an index is out of range")

    def inputs(self, operands: Mapping[Op, np.ndarray], limit: float) -> Finding:
        largest = {op: float(np.abs(operands[op].astype(np.float32)).max()) for op in self.floats}
        if np.isnan(list(largest.values())).any():  # No op is at fault.
            return Finding(self.dots[0], "an input has NaN, or a mask has a row of nothing but -inf", ())
        unsafe = [op for op in largest if largest[op] >= limit] or [op for op in largest if 0 < largest[op] < HALF_TINY]
        if not unsafe:
            return self.whole_region("a part of a weight is beyond the range of half precision")
        return self.values(unsafe, str(why_unsafe(largest[unsafe[0]])))

    def values(self, values: Iterable[Op], reason: str) -> Finding:
        """Blames the ops that compute or read these values, since the device must not hold them at all."""
        sources = (x for value in values for x in with_sources(value))
        ops = tuple(dict.fromkeys(op for x in sources for op in (x, *self.readers[x]) if op in self.inside))
        return Finding(ops[0], reason, ops) if ops else self.whole_region(reason)
