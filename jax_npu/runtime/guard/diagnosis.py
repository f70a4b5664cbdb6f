"""Finds the ops at fault in a failed call, by experiment.

The region's graph runs on the CPU many times, with some of its values rounded to half precision. The values at fault
are the fewest that must stay unrounded for the results to be right. So a harmless value, such as a mask's -1e9 or a
sound twin in another layer, is never blamed, and moving the blamed ops cannot leave the error behind on the device.
If rounding does not explain the failure, wrong_ops.py asks the NPU itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jax_npu.compiler.checks.parts import ops_of, twin_key
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Attention, Concat, Input, Layer, Movement, Resident
from jax_npu.compiler.ir.types import F32, HALF_TINY
from jax_npu.compiler.plan.planner import Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Request
from jax_npu.profiler.progress import progress
from jax_npu.runtime.arrays.deriving import ports_of
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.guard.blame import Cause, Finding, why_unsafe
from jax_npu.runtime.guard.comparison import miscounts, worst_ratio
from jax_npu.runtime.guard.reference import Answer, Arrays
from jax_npu.runtime.guard.search import needed
from jax_npu.runtime.guard.trial import Trial, unmoved
from jax_npu.runtime.guard.wrong_ops import wrong_nodes
from jax_npu.runtime.quantise.formats import Format

_DOTS = (Layer, Attention)
_RUNS_TO_SPARE_TWINS = 96  # The most runs of the region to spend on telling faulty values from their sound twins.
_BEYOND_ROUNDING = 2  # The NPU is suspected if its error is this many times what rounding gives.
_MAGNIFIED = "later ops magnify its rounding to half precision too much"
_HOW_TO_REPORT = (
    "Please report it in the project's issues, with the file that `jax-npu selftest` writes and, "
    "if you can share your weights, the files that JAX_NPU_DUMP_DIR gets"
)

# Gives the ratio of the error of a model's outputs to the allowed error.
ErrorOf = Callable[[Sequence[np.ndarray]], float]


def diagnose(
    request: Request,
    device: Device,
    answer: Answer,
    actual: Arrays | None,
    weights: Mapping[int, np.ndarray],
    loss_scale: float,
) -> Finding | None:
    """Finds the ops at fault, or returns None. `actual` has the device's results, if a comparison is what failed."""
    # A bundle keeps no graph, since that would hold a copy of the weights.
    plan = Planner(request, weights, evaluate).plan(request.excluded)
    if not (region := next((each for each in plan.regions if each.results == answer.reference.results), None)):
        return None
    tolerance = request.options.tolerance
    *_, allowed = answer.limits(tolerance)

    def times(factor: float, arrays: Arrays, ops: Sequence[Op]) -> list[np.ndarray]:
        pairs = zip(arrays, ops, strict=False)
        return [x.astype(F32) * F32.type(factor) if op in region.scaled else x for x, op in pairs]

    def error_in(results: Arrays) -> float:
        if any(map(miscounts, results, answer.results)):
            return math.inf
        return max(map(worst_ratio, answer.samples(results), answer.expected, allowed))

    def error_of(outputs: Arrays) -> float:
        return error_in(times(1 / loss_scale, [*map(np.multiply, outputs, region.units)], region.results))

    inputs = [*map(np.transpose, times(loss_scale, answer.given, region.inputs), region.orders.values())]
    inputs += ports_of(Format(region).copies, plan.program, weights)
    return _experiment(region, inputs, error_of, error_in(actual) if actual else math.inf, device)


def find_rounding_fault(region: Region, inputs: Arrays, error_of: ErrorOf) -> Finding | None:
    """Finds the value that an exported model cannot hold in half precision, and the op that magnifies its rounding.

    Unlike a region, such a model may rightly hold NaN, infinities and a mask's fills.
    """
    with progress(f"looking for the op at fault in {region.name}"):
        trial = Trial(region, inputs, saturate=False)
        at_fault = _fewest_unrounded(trial, error_of, [], error_of(trial.results(())))

    def holder(x: Node | None) -> Op | None:
        return next(iter(_ops_that_hold([x], region, trial.readers)), None) if x else None

    for x in at_fault:
        if np.isfinite(trial.largest[x]) and (reason := why_unsafe(trial.largest[x])) and (op := holder(x)):
            return Finding(op, reason, (op,))
    # No value is at fault if even f32 differs from JAX, as it does where a variance cancels in JAX too.
    source, op = holder(at_fault[0] if at_fault else None), holder(trial.magnifier_of(at_fault or trial.values))
    if not op:
        return Finding(source, _MAGNIFIED, (source,)) if source else None
    is_elsewhere = source and source_line(source) != source_line(op)
    rounded = f"{source.name} at {source_line(source)}" if source and is_elsewhere else "its operands"
    return Finding(op, f"it magnifies the rounding of {rounded} to half precision too much", (op,))


def _experiment(
    region: Region, inputs: Arrays, error_of: ErrorOf, device_error: float, device: Device
) -> Finding | None:
    """`device_error` is the failed call's error, as `error_of` measures it."""
    with progress(f"looking for the op at fault in {region.name}"):
        trial = Trial(region, inputs, device.saturates)
        ports = [x for x in trial.values if isinstance(x, Input | Resident)] + [unmoved(x) for x in region.outputs]
        at_fault = _not_finite(trial) or [x for x in ports if trial.largest.get(x, 0) >= device.target.input_limit]
        if device.is_half:
            rounding = error_of(trial.results(at_fault))
            if device.is_npu and not at_fault and rounding < min(1, device_error / _BEYOND_ROUNDING):
                # The limit has a margin on both sides: rounding stays below it, and the next input does not fail.
                nodes = wrong_nodes(region, trial, lambda outputs: error_of(outputs) <= (1 + rounding) / 2, device)
                if ops := tuple(ops_of(nodes, region)):
                    names = " and ".join(dict.fromkeys(node.name for node in nodes))
                    reason = f"the NPU computes {names} wrongly. {_HOW_TO_REPORT}"
                    return Finding((ops_of(nodes[:1], region) or ops)[0], reason, ops, Cause.UNFIT)
            at_fault += _fewest_unrounded(trial, error_of, at_fault, rounding)
    at_fault = at_fault or [x for x in ports if 0 < trial.largest.get(x, 0) < HALF_TINY]
    if not at_fault:
        return None
    at_fault.sort(key=lambda x: not why_unsafe(trial.largest[x]))
    reason = why_unsafe(trial.largest[at_fault[0]]) or _MAGNIFIED
    ops = _ops_that_hold(at_fault, region, trial.readers) or tuple(region.dots)
    return Finding(ops[0], reason, ops)


def _not_finite(trial: Trial) -> list[Node]:
    """The values that are NaN or infinite even in f32. It leaves out those that a dot has spread them to."""
    spread: set[Node] = set()
    for node in walk(trial.values, lambda x: x.inputs):
        if any(
            x in spread or (isinstance(node, _DOTS) and not np.isfinite(trial.largest.get(unmoved(x), 0)))
            for x in node.inputs
        ):
            spread.add(node)
    return [x for x in trial.values if not np.isfinite(trial.largest[x]) and x not in spread]


def _fewest_unrounded(trial: Trial, error_of: ErrorOf, known: list[Node], before: float) -> list[Node]:
    """`before` is the error with only the `known` values unrounded."""
    errors = {frozenset(known): before}  # A bisection often asks again what it has asked before.

    def error(groups: list[list[Node]]) -> float:
        if (unrounded := frozenset(known).union(*groups)) not in errors:
            errors[unrounded] = error_of(trial.results(unrounded))
        return errors[unrounded]

    def touches_a_dot(x: Node) -> bool:
        return any(isinstance(node, _DOTS) for node in (x, *trial.readers[x]))

    if before < 0.25:  # Rounding does not explain the failure.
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
    # Twins are tried together at first, so that this step takes no more runs for a deep model than for one layer.
    groups = needed(groups, lambda kept: error(kept) <= goal, runs=4 * len(groups))

    # Faulty twins mostly have extreme magnitudes, so this order puts them side by side.
    singles = sorted((x for group in groups for x in group), key=lambda x: (not touches_a_dot(x), trial.largest[x]))
    groups = needed([[x] for x in singles], lambda kept: error(kept) <= goal, _RUNS_TO_SPARE_TWINS)
    unrounded = {x for group in groups for x in group}
    return [x for x in trial.values if x in unrounded and x not in known]


def _ops_that_hold(values: list[Node], region: Region, readers: dict[Node, list[Node]]) -> tuple[Op, ...]:
    """The program's ops that compute or read these values. A node such as a norm stands for many ops."""
    inside = set(region.ops)
    held = {node.origin for node in region.nodes if not isinstance(node, Movement)}
    nodes = walk(values, lambda x: readers[x] if x in values or isinstance(x, Concat) else ())
    order = [*values, *(node for node in nodes if node not in values)]
    last_ops = [node.origin for node in order if node.origin]
    swallowed = walk(last_ops, lambda op: [x for x in op.inputs if x in inside and x not in held])
    return tuple(op for op in dict.fromkeys([*last_ops, *swallowed]) if op in inside)
