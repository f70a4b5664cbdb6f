"""Finds the ops at fault in a failed call, by experiment.

The region's graph runs on the CPU, with a switch on each value that rounds it to half precision. The values at fault
are the fewest that must stay unrounded for the results to be right. So a harmless value, such as a mask's -1e9, is
never blamed, and moving the blamed ops to the host cannot leave the error behind on the device.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.checks.blame import Blame, Finding, twin_key, why_unsafe
from jax_npu.compiler.emit.half_precision import rounded_to_half
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_model import build_named_model
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Attention, Concat, Constant, Input, Layer, Movement, Resident
from jax_npu.compiler.ir.types import F32, HALF_TINY
from jax_npu.compiler.plan.region import Region
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device.opening import UNFUSED_CPU_PROPERTIES, Device
from jax_npu.runtime.quantise.compression import as_inputs

_DOTS = (Layer, Attention)
_RUNS_TO_SPARE_DOTS = 48  # The most runs of the region to spend on keeping single dots on the device.


def diagnose(
    region: Region, inputs: Sequence[np.ndarray], error_of: Callable[[Sequence[np.ndarray]], float], device: Device
) -> Finding | None:
    """Finds the ops at fault, or returns None. `error_of` gives the ratio of the results' error to the allowed one."""
    with progress(f"looking for the op at fault in {region.name}"):
        trial = _Trial(region, inputs, device.emulates_saturation)
        ports = [x for x in trial.values if isinstance(x, Input | Resident)] + [_unmoved(x) for x in region.outputs]
        at_fault = _not_finite(trial) or [x for x in ports if trial.largest.get(x, 0) >= device.target.input_limit]
        if device.is_half and all(np.isfinite(trial.largest[x]) for x in at_fault):
            at_fault += _fewest_unrounded(trial, error_of, at_fault)
    at_fault = at_fault or [x for x in ports if 0 < trial.largest.get(x, 0) < HALF_TINY]
    if not at_fault:
        return None
    at_fault.sort(key=lambda x: not why_unsafe(trial.largest[x]))
    reason = why_unsafe(trial.largest[at_fault[0]]) or "the rounding of half precision is magnified"
    ops = _ops_that_hold(at_fault, region, trial.readers)
    return Finding(ops[0], reason, ops) if ops else Blame(region).whole_region(reason)


class _Trial:
    """The region's graph, compiled once with all its switches."""

    def __init__(self, region: Region, inputs: Sequence[np.ndarray], saturate: bool) -> None:
        model, names = build_named_model(region, {})
        self.values = [x for x in names if x.dtype == F32 and not isinstance(x, Movement)]
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in region.nodes:
            for x in node.inputs:
                self.readers[_unmoved(x)].append(node)
        self.inputs, self.result_count = as_inputs(model, inputs), len(region.results)

        switches = opset.parameter([len(self.values)], ov.Type.f32)
        switches.output(0).get_tensor().set_names({"switches"})
        by_name = {op.get_friendly_name(): op for op in model.get_ops()}
        magnitudes = []
        for number, node in enumerate(self.values):
            x = by_name[names[node]]
            users = x.output(0).get_target_inputs()
            is_on = opset.greater(opset.gather(switches, np.array(number), np.array(0)), np.float32(0))
            chosen = opset.select(is_on, rounded_to_half(x, saturate or isinstance(node, Constant)), x)
            for user in users:
                user.replace_source_output(chosen.output(0))
            flat = opset.abs(opset.reshape(x, np.array([-1]), False))
            # OpenVINO's maximum loses a NaN, and its mean keeps it.
            magnitudes += [reduce(flat, np.array([0]), True) for reduce in (opset.reduce_max, opset.reduce_mean)]
        model.add_parameters([switches])
        model.add_results([opset.result(opset.concat(magnitudes, 0))])
        self.compiled: Any = ov.Core().compile_model(model, "CPU", UNFUSED_CPU_PROPERTIES)

        pairs = self._run(self.values)[-1].reshape(-1, 2)
        self.largest = dict(zip(self.values, pairs.max(1).tolist(), strict=True))

    def results(self, unrounded: Collection[Node]) -> list[np.ndarray]:
        """The results with all values but these rounded. They are all NaN if one of the region's NaN checks fails."""
        *outputs, _ = self._run(unrounded)
        is_finite = all(np.isfinite(x).all() for x in outputs[self.result_count :])
        return [x if is_finite else np.full_like(x, np.nan) for x in outputs[: self.result_count]]

    def _run(self, unrounded: Collection[Node]) -> list[np.ndarray]:
        exact = set(unrounded)
        switches = np.array([x not in exact for x in self.values], F32)
        return list(self.compiled(self.inputs | {"switches": switches}).to_tuple())


def _unmoved(node: Node) -> Node:
    while isinstance(node, Movement) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def _not_finite(trial: _Trial) -> list[Node]:
    """The values that are NaN or infinite even in f32. It leaves out those that a dot has spread them to."""
    spread: set[Node] = set()
    for node in walk(trial.values, lambda x: x.inputs):
        if any(
            x in spread or (isinstance(node, _DOTS) and not np.isfinite(trial.largest.get(_unmoved(x), 0)))
            for x in node.inputs
        ):
            spread.add(node)
    return [x for x in trial.values if not np.isfinite(trial.largest[x]) and x not in spread]


def _fewest_unrounded(
    trial: _Trial, error_of: Callable[[Sequence[np.ndarray]], float], known: list[Node]
) -> list[Node]:
    def error(groups: list[list[Node]]) -> float:
        return error_of(trial.results([*known, *(x for group in groups for x in group)]))

    def touches_a_dot(x: Node) -> bool:
        return any(isinstance(node, _DOTS) for node in (x, *trial.readers[x]))

    if (before := error([])) < 0.25:  # Rounding does not explain the failure.
        return []
    goal = min(0.75, before / 2)  # The goal has a margin, so that the next input does not fail again.
    twins: dict[object, list[Node]] = defaultdict(list)
    for x in trial.values:
        named = (node.origin for node in (x, *trial.readers[x]))
        place = twin_key(op) if (op := next(filter(None, named), None)) else x
        twins[type(x), x.shape, touches_a_dot(x), place].append(x)
    # The values beside dots are the first to be rounded, so that dots stay on the device if possible.
    groups = sorted(twins.values(), key=lambda group: not touches_a_dot(group[0]))
    if not error(groups) <= goal:
        return []
    groups = _needed(groups, lambda kept: error(kept) <= goal, runs=4 * len(groups))

    others = [group for group in groups if not touches_a_dot(group[0])]
    beside_dots = sorted(
        (x for group in groups if touches_a_dot(group[0]) for x in group), key=trial.largest.__getitem__
    )
    singles = _needed([[x] for x in beside_dots], lambda kept: error(others + kept) <= goal, _RUNS_TO_SPARE_DOTS)
    needed = {x for group in others + singles for x in group}
    return [x for x in trial.values if x in needed and x not in known]


def _needed(groups: list[list[Node]], suffices: Callable[[list[list[Node]]], bool], runs: int) -> list[list[Node]]:
    """The groups that are needed for `suffices`. It bisects for at most `runs` runs, and drops early groups first."""
    kept: list[list[Node]] = []
    undecided = [groups] if groups else []
    for _ in range(runs):
        if not undecided:
            break
        part = undecided.pop(0)
        if suffices([*kept, *(group for rest in undecided for group in rest)]):
            continue
        if len(part) == 1:
            kept += part
        else:
            undecided[:0] = part[: len(part) // 2], part[len(part) // 2 :]
    return [*kept, *(group for rest in undecided for group in rest)]


def _ops_that_hold(values: list[Node], region: Region, readers: dict[Node, list[Node]]) -> tuple[Op, ...]:
    """The program's ops that compute or read these values. A node such as a norm stands for many ops."""
    inside = set(region.ops)
    held = {node.origin for node in region.nodes if not isinstance(node, Movement)}
    nodes = walk(values, lambda x: readers[x] if x in values or isinstance(x, Concat) else ())
    order = [*values, *(node for node in nodes if node not in values)]
    last_ops = [node.origin for node in order if node.origin]
    swallowed = walk(last_ops, lambda op: [x for x in op.inputs if x in inside and x not in held])
    return tuple(op for op in dict.fromkeys([*last_ops, *swallowed]) if op in inside)
