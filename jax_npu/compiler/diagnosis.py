"""Finds the ops to blame for a call that was handed back, from the magnitudes that their values have on the host."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jax_npu.compiler.graph import Node
from jax_npu.compiler.host_helpers import on_host
from jax_npu.compiler.nodes import along, elementwise
from jax_npu.compiler.program import Op, walk, with_sources
from jax_npu.compiler.region import Region
from jax_npu.compiler.types import FLOATS, HALF_MAX, HALF_TINY

_SMALL = 8 * HALF_TINY  # A value's largest element, below which most of its others have lost digits.
_CANCELLATION = 16  # A difference this much smaller than its operands has lost too many of their eleven bits.
_LARGE_ARGUMENT = 32  # From here up, an argument is rounded by enough to move a sine or an exponential by 2%.


@dataclass(frozen=True)
class Finding:
    where: Op
    reason: str
    ops: tuple[Op, ...]  # Those to move to the host if it keeps happening.


class Diagnosis:
    def __init__(self, region: Region) -> None:
        self.inside, self.seeds, self.conditions = set(region.ops), region.seeds, region.conditions
        self.inputs = [op for op in region.inputs if op.dtype in FLOATS]
        # What a recognised pattern has swallowed, such as the squares in a norm, is never held on the device.
        computed = {node.origin for node in region.nodes}
        self.held = [op for op in region.ops if op.dtype in FLOATS and (op in computed or op in region.results)]

        self.readers: dict[Op, list[Op]] = defaultdict(list)  # The members that read each op.
        given = self.inside.union(region.operands)
        for op in region.ops:
            for x in walk(op.inputs, lambda x: () if x in given else x.inputs):
                self.readers[x].append(op)

    def probes(self) -> list[Op]:
        """Ops that give the largest magnitude in each value that the device holds."""

        def probe(op: Op) -> Op:
            magnitude = elementwise("abs", Node("input", (), op.shape, {"source": op}))
            return on_host(along("reduce_max", magnitude, range(magnitude.rank)), "probe").attrs["source"]

        return [probe(op) for op in self.held]

    def of_whole_region(self, reason: str) -> Finding:
        return Finding(self.seeds[0], reason, tuple(self.seeds))

    def of_conditions(self, operands: Mapping[Op, np.ndarray]) -> Finding:
        return self._blame((op for op in self.conditions if not operands[op].all()), "an index is out of range")

    def of_values(self, operands: Mapping[Op, np.ndarray], probe: Callable[[], Sequence[np.ndarray]]) -> Finding:
        largest = {op: float(np.abs(operands[op].astype(np.float32)).max()) for op in self.inputs}
        if any(np.isnan(list(largest.values()))):
            return Finding(
                self.seeds[0], "an input has NaN, or a mask has a row of nothing but -inf", ()
            )  # No op is at fault.
        largest |= {op: value.item() for op, value in zip(self.held, probe(), strict=True)}

        if unsafe := [op for op, value in largest.items() if not value < HALF_MAX]:
            return self._blame(unsafe, f"a value of {largest[unsafe[0]]:.3g} is beyond half precision")
        if tiny := [op for op, value in largest.items() if 0 < value < _SMALL]:
            return self._blame(tiny, f"a value of {largest[tiny[0]]:.3g} is too small for half precision")
        if magnified := [x for op in self.held for x in op.inputs if self._magnifies(op, x, largest)]:
            # Whatever led to these values is magnified with them, except a small term of a sum.
            def large_inputs(op: Op) -> list[Op]:
                floor = largest.get(op, 0) / _CANCELLATION if op.name in ("add", "subtract") else 0
                return [x for x in op.inputs if largest.get(x, floor) >= floor] if op in self.inside else []

            return self._blame(
                [x for x in walk(magnified, large_inputs)[::-1] if x in largest],
                "the rounding of half precision is magnified",
            )
        return self.of_whole_region("its result differs from the host's")

    def _magnifies(self, op: Op, x: Op, largest: Mapping[Op, float]) -> bool:
        if op.name in ("add", "subtract"):
            return largest.get(x, 0) > _CANCELLATION * largest[op]
        return op.name in ("cosine", "exponential", "sine") and largest.get(x, 0) > _LARGE_ARGUMENT

    def _blame(self, values: Iterable[Op], reason: str) -> Finding:
        """The host must both compute these values and read them."""
        sources = (x for value in values for x in with_sources(value))
        ops = tuple(dict.fromkeys(op for x in sources for op in (x, *self.readers[x]) if op in self.inside))
        return Finding(ops[0], reason, ops) if ops else self.of_whole_region(reason)
