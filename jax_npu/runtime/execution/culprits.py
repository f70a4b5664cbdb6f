"""Finds the ops for which Intel's compiler fails on a region, by compiling parts of that region."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from jax_npu.compiler.checks.parts import kind_of, ops_of, part_of, steps_of
from jax_npu.compiler.emit.openvino_model import build_model, build_named_model
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Elementwise
from jax_npu.compiler.plan.region import Region
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device import loading, refusals, worker
from jax_npu.runtime.device.opening import Device

_MOST_SEARCHES, _MOST_COMPILES = 4, 24
_SHARE_OF_A_PART = 1 / 4  # A part is far smaller than its region, so it gets this share of the region's deadline.


class _OutOfBudget(Exception):
    pass


class CulpritSearch:
    """The searches for one plan. Together they may take as long as one compile may."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._searches_left, self._compiles_left = _MOST_SEARCHES, _MOST_COMPILES
        self._seconds_left = worker.limits()[0]

    def ops_at_fault(self, region: Region, refusal: loading.Refused) -> list[Op]:
        """The ops to move to the host, or none if they are not found. Raises Unsupported on a temporary failure."""
        if sum(not isinstance(node, Elementwise) for node in steps_of(region)) < 2:
            return []  # A lone dot and its activation leave nothing to save.
        names = build_named_model(region, {})[1]
        if (blamed := refusals.nodes_at_fault(refusal.key)) is None:
            compiles_left = self._compiles_left
            try:
                with progress(f"looking for the op in {region.name} that Intel's compiler fails on"):
                    blamed = [names[node] for node in self._nodes_at_fault(region, names, str(refusal))]
            except _OutOfBudget:
                if self._compiles_left == compiles_left:  # Other regions spent the budget. The next process searches.
                    return []
                blamed = []
            refusals.remember_nodes_at_fault(refusal.key, blamed)
        return ops_of([node for node, name in names.items() if name in blamed], region)

    def _nodes_at_fault(self, region: Region, names: Mapping[Node, str], message: str) -> list[Node]:
        if not self._searches_left:
            raise _OutOfBudget
        self._searches_left -= 1
        steps = steps_of(region)
        kinds = defaultdict(list)
        for node in steps:
            kinds[kind_of(node)].append(node)
        named = [twins for twins in kinds.values() if any(_is_named(names[node], message) for node in twins)]
        suspects = named + [twins for twins in kinds.values() if twins not in named]

        def fails(count: int) -> bool:
            # Layers repeat, so each kind of node is compiled only for the first op that has it.
            nodes = [node for twins in suspects[:count] for node in twins if node.origin is twins[0].origin]
            return len(nodes) == len(steps) or self._fails(region, nodes)

        if count := _fewest_that_fail(fails, len(suspects), guess=len(named)):
            return suspects[count - 1]
        # No kind of node fails, so the region is too large. A cheap op near its middle goes to the host to split it.
        from_the_middle = steps[len(steps) // 2 :] + steps[: len(steps) // 2][::-1]
        return next(([x] for x in from_the_middle if not any(op.is_dot for op in ops_of([x], region))), [])

    def _fails(self, region: Region, nodes: list[Node]) -> bool:
        deadline = worker.limits()[0] * _SHARE_OF_A_PART
        if not self._compiles_left or self._seconds_left <= 0:
            raise _OutOfBudget
        start = time.monotonic()
        is_taken = loading.compiles(
            self._device, build_model(part_of(region, nodes)), min(deadline, self._seconds_left)
        )
        self._compiles_left -= 1
        self._seconds_left -= time.monotonic() - start
        if not is_taken and self._seconds_left <= 0:  # The part did not have its whole deadline.
            raise _OutOfBudget
        return not is_taken


def _is_named(name: str, message: str) -> bool:
    """Whether the message has a node's name, such as MVN_7, or the compiler's name for its type, such as 'VPU.MVN6'."""
    return bool(re.search(rf"\b{name}\b|'(IE|VPU)\.{name.rpartition('_')[0]}\d*'", message))


def _fewest_that_fail(fails: Callable[[int], bool], total: int, guess: int) -> int | None:
    """Bisects for the least count, from 1 to `total`, that fails. It tries `guess` first, unless that is 0."""
    passing, failing = 0, total + 1
    while failing - passing > 1:
        count = guess if passing < guess < failing else (passing + failing) // 2
        passing, failing = (passing, count) if fails(count) else (count, failing)
    return failing if failing <= total else None
