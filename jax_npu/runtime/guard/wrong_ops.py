"""Finds the ops that the NPU computes wrongly, by running parts of a region on it and the rest on the CPU.

A part is the region's first steps, so that each keeps the ops before it. Intel's compiler errs mostly where it fuses
several ops, and the last of those would be right if it ran alone.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jax_npu.compiler.checks.parts import by_kind, kind_of, part_within, steps_of
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F16, F32, FLOATS, HALF_MAX
from jax_npu.compiler.plan.region import Region
from jax_npu.runtime.device import compiling, loading
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.guard.search import Budget, OutOfBudget, fewest_that_fail, needed
from jax_npu.runtime.guard.trial import Trial


def wrong_nodes(
    region: Region, trial: Trial, are_right: Callable[[Sequence[np.ndarray]], bool], device: Device
) -> list[Node]:
    """The nodes that must leave the device for the results to be right, or those found until the budget ran out.

    A node's twins in other layers go with it. They are compiled alike, so only this call's data can hide their fault.
    """
    steps, budget = steps_of(region), Budget(device)
    kinds = by_kind(steps)
    verdicts = {frozenset[Node](): not are_right(trial.results_from({}))}

    def fails(nodes: list[Node]) -> bool:
        if (key := frozenset(nodes)) not in verdicts:
            verdicts[key] = not are_right(_results(region, nodes, trial, device, budget))
        return verdicts[key]

    def without(moved: list[Hashable]) -> list[Node]:
        gone = {node for kind in moved for node in kinds[kind]}
        return [node for node in steps if node not in gone]

    def first_wrong(nodes: list[Node]) -> Node | None:
        count = fewest_that_fail(lambda count: fails(nodes[:count]), len(nodes), guess=len(nodes))
        return nodes[count - 1] if count else None

    if fails([]):  # The graph is wrong on the CPU too.
        return []
    found: list[Hashable] = []
    suspects: list[Hashable] = []
    with suppress(OutOfBudget, Unsupported):
        # Once one tanh is wrong, every other tanh is a suspect. That spares a bisection for each.
        while wrong := first_wrong(without(found + suspects)):
            found.append(kind_of(wrong))
            suspects += [kind for kind, twins in kinds.items() if twins[0].name == wrong.name and kind != found[-1]]
        found += needed(suspects, lambda kept: not fails(without(found + kept)), budget.compiles_left)
    return [node for kind in found for node in kinds[kind]]


def _results(region: Region, nodes: list[Node], trial: Trial, device: Device, budget: Budget) -> list[np.ndarray]:
    """The region's results, with these nodes computed on the device and all others on the CPU."""
    part, outputs = part_within(region, nodes)
    with budget.one_compile() as seconds:
        model = compiling.compile_part(device, part, seconds)
    sources: list[Any] = [*part.orders, *part.residents]
    from_the_cpu = [x for x in sources if x not in trial.ports]
    ports = {x: _on_a_port(trial.ports[x] if x in trial.ports else np.zeros(x.shape, x.dtype)) for x in sources}
    # The CPU's nodes may lie between the device's. Each round settles one more of them, until no input changes.
    for _ in range(len(from_the_cpu) + 1):
        answers = loading.run_once(device, model, [ports[x] for x in sources])
        given = dict(zip(outputs, map(_from_a_port, answers, outputs), strict=True))
        fresh = {x: _on_a_port(value) for x, value in trial.values_of(from_the_cpu, given).items()}
        if fresh.items() <= ports.items():
            break
        ports |= fresh
    return trial.results_from(given)


def _on_a_port(value: np.ndarray) -> bytes:
    return (value.astype(F32).clip(-HALF_MAX, HALF_MAX).astype(F16) if value.dtype in FLOATS else value).tobytes()


def _from_a_port(content: bytes, node: Node) -> np.ndarray:
    return np.frombuffer(content, F16 if node.dtype == F32 else node.dtype).astype(node.dtype).reshape(node.shape)
