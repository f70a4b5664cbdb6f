"""Finds the ops for which Intel's compiler fails on a region, by compiling parts of that region."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from jax_npu.compiler.checks.blame import twin_key
from jax_npu.compiler.emit.openvino_model import build_model, build_named_model
from jax_npu.compiler.hlo.program import VIEWS, Op
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Elementwise, Input, Movement, Stored
from jax_npu.compiler.plan.region import Region
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device import loading, refusals, worker
from jax_npu.runtime.device.opening import Device

_MOST_SEARCHES, _MOST_COMPILES = 4, 24
_SHARE_OF_A_PART = 1 / 4  # A part is far smaller than its region, so it gets this share of the region's deadline.


class _OutOfBudget(Exception):
    pass


class Search:
    """The searches for one plan. Together they may take as long as one compile may."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._searches, self._compiles = _MOST_SEARCHES, _MOST_COMPILES
        self._seconds = worker.limits()[0]

    def ops_at_fault(self, region: Region, refusal: loading.Refused) -> list[Op]:
        """The ops to move to the host, or none if they are not found. Raises Unsupported on a temporary failure."""
        if sum(not isinstance(node, Elementwise) for node in _steps(region)) < 2:
            return []  # A lone dot and its activation leave nothing to save.
        names = build_named_model(region, {})[1]
        if (blamed := refusals.culprits(refusal.key)) is None:
            try:
                with progress(f"looking for the op in {region.name} that Intel's compiler fails on"):
                    blamed = [names[node] for node in self._nodes_at_fault(region, names, str(refusal))]
            except _OutOfBudget:
                blamed = []
            refusals.remember_culprits(refusal.key, blamed)
        return _ops_of([node for node, name in names.items() if name in blamed], region)

    def _nodes_at_fault(self, region: Region, names: Mapping[Node, str], message: str) -> list[Node]:
        if not self._searches:
            raise _OutOfBudget
        self._searches -= 1
        steps = _steps(region)
        kinds = defaultdict(list)
        for node in steps:
            kinds[_kind(node)].append(node)
        named = [twins for twins in kinds.values() if any(_is_named(names[node], message) for node in twins)]
        suspects = named + [twins for twins in kinds.values() if twins not in named]

        def fails(count: int) -> bool:
            # Layers repeat, so each kind of node is compiled only for the first op that has it.
            nodes = [node for twins in suspects[:count] for node in twins if node.origin is twins[0].origin]
            return len(nodes) == len(steps) or self._fails(region, nodes)

        if count := _fewest_that_fail(fails, len(suspects), guess=len(named)):
            return suspects[count - 1]
        # Each kind of node passes, so the region is too large. Any op on the host splits it, and a dot is costly there.
        from_the_middle = steps[len(steps) // 2 :] + steps[: len(steps) // 2][::-1]
        return next(([x] for x in from_the_middle if not any(op.is_dot for op in _ops_of([x], region))), [])

    def _fails(self, region: Region, nodes: list[Node]) -> bool:
        deadline = worker.limits()[0] * _SHARE_OF_A_PART
        if not self._compiles or self._seconds <= 0:
            raise _OutOfBudget
        start = time.monotonic()
        is_taken = loading.compiles(self._device, build_model(_part(region, nodes)), min(deadline, self._seconds))
        self._compiles, self._seconds = self._compiles - 1, self._seconds - (time.monotonic() - start)
        if not is_taken and self._seconds <= 0:  # The part did not have its whole deadline.
            raise _OutOfBudget
        return not is_taken


def _steps(region: Region) -> list[Node]:
    """The nodes that compute something."""
    return [node for node in region.nodes if not isinstance(node, Input | Stored | Movement)]


def _kind(node: Node) -> Hashable:
    return node.name, tuple(x.shape for x in node.inputs), node.shape, node.origin and twin_key(node.origin)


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


def _part(region: Region, nodes: list[Node]) -> Region:
    """A region of these nodes, and of the movements of their operands, which a refusal often depends on."""
    chosen = set(nodes)

    def is_kept(node: Node) -> bool:
        return node in chosen or isinstance(node, Input | Stored | Movement)

    copies: dict[Node, Node] = {}
    for node in walk(nodes, lambda node: node.inputs if is_kept(node) else ()):
        # A node has the shape and dtype that a port needs, so it can stand for the op that an input comes from.
        copies[node] = (
            node.on(*map(copies.__getitem__, node.inputs)) if is_kept(node) else Input(node.shape, node, node.dtype)
        )
    read = {x for node in copies if is_kept(node) for x in node.inputs}
    return replace(region, outputs=[copies[node] for node in nodes if node not in read])


def _ops_of(nodes: list[Node], region: Region) -> list[Op]:
    """The program's ops that these nodes compute, dots first. A node such as a norm stands for many ops."""
    # A NaN check has no origin, so the op that it checks takes the blame.
    last = [op for node in nodes for op in [x.origin for x in nodes_of([node]) if x.origin][-1:]]
    swallowed = set(region.ops) - {node.origin for node in _steps(region)}
    # A broadcast belongs to no region, but it lies between the ops of a norm.
    ops = walk(last, lambda op: [x for x in op.inputs if x in swallowed or x.name in VIEWS])
    return sorted((op for op in reversed(ops) if op in swallowed or op in last), key=lambda op: not op.is_dot)
