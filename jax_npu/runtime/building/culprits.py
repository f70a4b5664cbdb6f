"""Finds the ops for which Intel's compiler fails on a region, by compiling parts of that region."""

import re
from collections.abc import Mapping

from jax_npu.compiler.checks.parts import by_kind, ops_of, part_of, steps_of
from jax_npu.compiler.emit.openvino_model import build_named_model
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Elementwise
from jax_npu.compiler.plan.region import Region
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device import compiling, refusals
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.guard.search import Budget, OutOfBudget, fewest_that_fail

_MOST_SEARCHES = 4
_SHARE_OF_A_PART = 1 / 4  # A part is far smaller than its region, so it gets this share of the region's deadline.


class CulpritSearch:
    """The searches for one plan. They share one budget."""

    def __init__(self, device: Device) -> None:
        self._device, self._budget, self._searches_left = device, Budget(device), _MOST_SEARCHES

    def ops_at_fault(self, region: Region, refusal: compiling.Refused) -> list[Op]:
        """The ops to move to the host, or none if they are not found. Raises Unsupported if it cannot search now."""
        if sum(not isinstance(node, Elementwise) for node in steps_of(region)) < 2:
            return []  # A lone dot and its activation leave nothing to save.
        names = build_named_model(region, {})[1]
        if (blamed := refusals.nodes_at_fault(refusal.key)) is None:
            compiles_left = self._budget.compiles_left
            try:
                with progress(f"looking for the op in {region.name} that Intel's compiler fails on"):
                    blamed = [names[node] for node in self._nodes_at_fault(region, names, str(refusal))]
            except OutOfBudget:
                if self._budget.compiles_left == compiles_left:
                    raise Unsupported("other regions have spent the budget") from None
                blamed = []
            refusals.remember_nodes_at_fault(refusal.key, blamed)
        return ops_of([node for node, name in names.items() if name in blamed], region)

    def _nodes_at_fault(self, region: Region, names: Mapping[Node, str], message: str) -> list[Node]:
        if not self._searches_left:
            raise OutOfBudget
        self._searches_left -= 1
        steps = steps_of(region)
        kinds = by_kind(steps)
        named = [twins for twins in kinds.values() if any(_is_named(names[node], message) for node in twins)]
        suspects = named + [twins for twins in kinds.values() if twins not in named]

        def fails(count: int) -> bool:
            # Layers repeat, so each kind of node is compiled only for the first op that has it.
            nodes = [node for twins in suspects[:count] for node in twins if node.origin is twins[0].origin]
            return len(nodes) == len(steps) or self._fails(region, nodes)

        if count := fewest_that_fail(fails, len(suspects), guess=len(named)):
            return suspects[count - 1]
        # No kind of node fails, so the region is too large. A cheap op near its middle goes to the host to split it.
        from_the_middle = steps[len(steps) // 2 :] + steps[: len(steps) // 2][::-1]
        return next(([x] for x in from_the_middle if not any(op.is_dot for op in ops_of([x], region))), [])

    def _fails(self, region: Region, nodes: list[Node]) -> bool:
        deadline = self._device.options.compile_seconds * _SHARE_OF_A_PART
        with self._budget.one_compile() as seconds:
            is_taken = compiling.compiles(self._device, part_of(region, nodes), min(deadline, seconds))
        if not is_taken and self._budget.seconds_left <= 0:  # The part did not have its whole deadline.
            raise OutOfBudget
        return not is_taken


def _is_named(name: str, message: str) -> bool:
    """Whether the message has a node's name, such as MVN_7, or the compiler's name for its type, such as 'VPU.MVN6'."""
    return bool(re.search(rf"\b{name}\b|'(IE|VPU)\.{name.rpartition('_')[0]}\d*'", message))
