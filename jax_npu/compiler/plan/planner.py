"""Splits a program, given its weights, into regions and the host ops around them."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np

from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.locations import backward_ops
from jax_npu.compiler.hlo.program import Block, Op, Program, viewed, with_sources
from jax_npu.compiler.ir.graph import Unsupported, nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Assume, Input, InUnits, Magnitudes, Resident
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.lowering import RULES, Lowered, Operands, lower
from jax_npu.compiler.lowering.state import State, states_of
from jax_npu.compiler.plan import cost, integers
from jax_npu.compiler.plan.fold import Evaluate, constant_ops, decided_by, fold, resident_views
from jax_npu.compiler.plan.frames import frame_steps, widenings
from jax_npu.compiler.plan.inputs import described
from jax_npu.compiler.plan.partition import OUTSIDE_REGIONS, Partition, partition
from jax_npu.compiler.plan.pipeline import optimise
from jax_npu.compiler.plan.region import Region, Schedules
from jax_npu.compiler.plan.rounding.cotangents import with_scaled_cotangents
from jax_npu.compiler.plan.rounding.ends import follow_results
from jax_npu.compiler.plan.rounding.exactness import cancelling_ops, exact_dots, small_dots_before_jumps
from jax_npu.compiler.rewrites.loops import trip_count
from jax_npu.compiler.rewrites.streams import normalises
from jax_npu.target import Target


@dataclass
class Plan:
    program: Program
    fixed: set[Op]  # The ops that only weights decide: constants, resident arguments, and views of those.
    states: Mapping[Op, State]
    schedules: Schedules = field(default_factory=dict)
    reasons: dict[Op, str] = field(default_factory=dict)  # Why each op on the host is there.
    arguments: set[Op] = field(default_factory=set)  # The arguments that the host program reads.
    cheap_dots: set[Op] = field(default_factory=set)  # Small dots kept on the host by design, as for rotary angles.
    backward: set[Op] = field(default_factory=set)  # The ops of backward passes.

    def steps(self, block: Block | None = None, trips: int = 1) -> Iterator[tuple[Op | Region, int]]:
        """Every host op and region in the order that they run, with how often that is, as far as is known."""
        for step in self.schedules[block or self.program.main]:
            yield step, trips
            if isinstance(step, Op):
                inner = trip_count(step) if step.name == "while" else None
                for body in step.blocks:
                    yield from self.steps(body, trips * (1 if inner is None else inner))

    def is_invariant(self, op: Op) -> bool:
        """Whether the op has one value throughout a call, however often a loop reads it."""
        return all(x in self._invariants for x in (op.inputs if op.build else [op]))

    @cached_property
    def _invariants(self) -> set[Op]:
        return decided_by(self.program, [*self.program.main.arguments, *self.program.main.ops])

    @property
    def regions(self) -> list[Region]:
        return [step for step, _ in self.steps() if isinstance(step, Region)]

    @property
    def dots_on_host(self) -> list[Op]:
        """The dots that the host runs in each call, except constant ones and the `cheap_dots`."""
        dots = [op for op, _ in self.steps() if isinstance(op, Op) and op.is_dot and op not in self.fixed]
        return [op for op in dots if op not in self.cheap_dots]


class Planner:
    """Folds and lowers once. Then it plans, as often as ops have to be sent back to the host."""

    def __init__(
        self,
        program: Program,
        weights: Mapping[int, np.ndarray],
        residents: Mapping[int, Magnitudes],
        evaluate: Evaluate,
        target: Target,
        min_flops: int | None,
    ) -> None:
        self.program, self.target, self.min_flops = program, target, min_flops
        self.smallest = cost.smallest_region(program, min_flops)
        folded = constant_ops(program, weights)
        views: dict[Op, Magnitudes | None] = {program.main.arguments[index]: each for index, each in residents.items()}
        views |= dict.fromkeys(resident_views(program, residents, folded))
        self.fixed = folded | views.keys()
        self.of_weights = constant_ops(program, [*weights, *residents])

        varying = [op for op in program.main.all_ops() if op not in self.fixed]
        wanted = [x for op in (*varying, *views) if op.name in RULES for x in op.inputs if x in folded and x.dtype]
        layers = [x for op in varying if op.is_dot for x in op.inputs if x in folded]
        steps = {x: found for x in layers if x.dtype in FLOATS and (found := integers.dequantisation(x))}
        known = fold(program, [*wanted, *(x for s in steps.values() for x in integers.needed_by(s))], weights, evaluate)
        operands = Operands(known, {x: integers.integers_of(found, known) for x, found in steps.items()}, views)
        self.backward = backward_ops(list(program.main.all_ops()))
        self.states = states_of(program.main, operands)
        self.widened = widenings((op for op in varying if op not in self.backward), known, self.fixed)
        self.lowered: dict[Op, Lowered] = {}
        self.unsupported = exact_dots(program)
        for op in varying:
            try:
                self.lowered[op] = lower(op, operands)
            except Unsupported as reason:
                self.unsupported |= {op: str(reason), **reason.culprits}

    def plan(self, excluded: Mapping[Op, str]) -> Plan:
        """Plans the program. `excluded` has the ops that must stay on the host, each with its reason."""
        plan = Plan(self.program, self.fixed, self.states, reasons=self.unsupported | dict(excluded))
        plan.backward, plan.arguments = self.backward, set(self._schedule(plan, self.program.main))
        for number, region in enumerate(plan.regions):
            region.name = f"region_{number}"
        return plan

    def _schedule(self, plan: Plan, block: Block) -> list[Op]:
        """Adds the block to the plan, and returns what it reads but does not compute."""
        captures = {
            op: [x for inner in op.blocks for x in self._schedule(plan, inner) if x not in inner.arguments]
            for op in block.ops
            if op.blocks
        }
        varying = [op for op in block.ops if op not in self.fixed]
        quantising = {x for op in block.ops if op in self.lowered for x in self.lowered[op].covers}
        cheap_dots = small_dots_before_jumps(varying)
        plan.cheap_dots.update(cheap_dots)
        plan.reasons = cancelling_ops(block, self.fixed, quantising) | cheap_dots | plan.reasons
        states = {op: found for op, found in self.states.items() if found.block is block}
        views = {op for found in states.values() for op in found.views}
        while True:
            lowered = {op: self.lowered[op] for op in varying if op not in plan.reasons}
            parts = partition(block, lowered, captures, views, self.backward)
            frames = frame_steps({op: self.widened[op] for op in varying if op in self.widened}, lowered)
            regions, rejected = self._regions(parts, states, frames)
            if not rejected:
                break
            plan.reasons |= rejected
        plan.reasons |= parts.reasons

        stages: dict[int, list[Op | Region]] = defaultdict(list)
        on_host = _live_on_host(parts, block, regions, captures)
        for op in parts.order:
            if op in on_host:
                stages[parts.host_stage[op]].append(op)
        for stage, region in regions.items():
            stages[stage] += [*(op for op in region.operands if op.build and op not in parts.host_stage), region]
        plan.schedules[block] = [step for stage in sorted(stages) for step in stages[stage]]
        follow_results(block, plan.schedules[block], self.backward)
        own = set(parts.order)
        return [op for op in on_host if op not in own and not op.build]

    def _regions(
        self, parts: Partition, states: Mapping[Op, State], frames: Mapping[Op, Lowered]
    ) -> tuple[dict[int, Region], dict[Op, str]]:
        """The region of each stage, or else ops to send back to the host."""
        members = defaultdict(list)
        for op in parts.order:
            if op in parts.members:
                members[parts.members[op]].append(op)
        regions, rejected = {}, {}
        for stage, ops in members.items():
            try:
                results = [op for op in ops if parts.needed_by[op] - {stage} and not parts.is_on_host(op)]
                tail = [op for op, own in parts.recomputed.items() if own == stage and op not in parts.members]
                regions[stage] = self._region(ops, results, tail, parts.repeated, states, frames)
            except Unsupported as reason:
                movable = {*parts.members, *parts.repeated, *(frames.keys() - self.widened.keys())}
                known = {op: why for op, why in reason.culprits.items() if op in movable}
                dots = [op for op in ops if op.is_dot]
                rejected.update(known or dict.fromkeys(dots or ops, str(reason)))
        return regions, rejected

    def _region(
        self,
        ops: list[Op],
        results: list[Op],
        tail: list[Op],
        repeated: set[Op],
        states: Mapping[Op, State],
        frames: Mapping[Op, Lowered],
    ) -> Region:
        """`tail` has the ops that follow the region's last dots, on the host. `frames` is from `frame_steps`."""
        inside = repeated.union(ops)
        outputs, conditions = _join([self.lowered[op].node for op in results], self.lowered, inside, states)
        flops = sum(flops_of(op) for op in ops if op.is_dot)
        crossing = [op for op in _back_to_frames(outputs, frames) if op not in frames]
        self._require_worth(work := self._work(flops, nodes_of(outputs), crossing, results, ops, tail))
        # Seeds are chosen first, since they cross times the loss scale, which bytes cannot.
        outputs, is_scaled = with_scaled_cotangents(outputs, self.backward)
        if steps := [op for op in _back_to_frames(outputs, frames) if op in frames]:
            outputs, _ = _join(outputs, frames, set(steps), states)
            ops = [*steps, *ops]
            inside.update(steps, *(frames[op].covers for op in steps))
        before_norms = set(walk(filter(normalises, tail), lambda op: () if op in results or op.is_dot else op.inputs))
        outputs, history = optimise(outputs, self.target, [i for i, op in enumerate(results) if op in before_norms])
        self._require_worth(replace(work, idle_flops=cost.idle_flops(nodes_of(outputs), self.target)))
        units = [x.unit if isinstance(x, InUnits) else 1.0 for x in outputs[: len(results)]]
        outputs = [x.x if isinstance(x, InUnits) else x for x in outputs]
        inputs = _inputs_of(outputs)
        inside.update(x for op in ops if op not in steps for x in self.lowered[op].covers if x not in inputs)
        original = walk(results, lambda op: op.inputs if op in inside or op in self.fixed else ())
        given = {*inside, *self.fixed, *inputs, *conditions}
        extras = [op for op in original if op not in given]
        patched = {op: states[op] for op in inputs if op in states}
        extras += dict.fromkeys(rows for state in patched.values() for _, rows in state.writes if rows not in given)
        weights = [op for op in original if op.name == "argument" and op in self.fixed]
        seeds = (node.source for node in nodes_of(outputs) if isinstance(node, Input) and node.is_seed)
        scaled = {*seeds, *compress(results, is_scaled)}
        return Region(
            ops,
            results,
            outputs,
            inputs,
            conditions,
            extras,
            weights,
            patched,
            scaled,
            units,
            flops,
            self.target,
            history,
        )

    def _work(
        self, flops: int, nodes: list[Node], inputs: list[Op], results: list[Op], ops: list[Op], tail: list[Op]
    ) -> cost.Work:
        if not flops or not any(isinstance(node, Input | Resident) for node in nodes):
            raise Unsupported(OUTSIDE_REGIONS)
        # A region is weighed together with its tail. What the tail reduces is written and read wherever the dots run.
        read = {viewed(x, ["broadcast_in_dim"]) for op in tail for x in op.inputs}
        leaving = min(sum(op.nbytes for op in each) for each in (results, {*results, *tail} - read))
        crossing = leaving + sum(op.nbytes for op in inputs if op not in self.states)
        weights = sum(x.nbytes for op in ops if op.is_dot for x in op.inputs if x in self.of_weights)
        weights += sum(op.nbytes for op in inputs if op in self.states)
        return cost.Work(flops, crossing, weights, cost.reduced_bytes(ops + tail))

    def _require_worth(self, work: cost.Work) -> None:
        if reason := cost.why_too_small(self.target, self.min_flops, self.smallest, work):
            raise Unsupported(reason)


def _join(
    outputs: list[Node], lowered: Mapping[Op, Lowered], inside: set[Op], states: Container[Op]
) -> tuple[list[Node], list[Op]]:
    """Joins the lowered ops `inside` into one graph. Returns its outputs, and the conditions that it assumes."""

    def inputs(node: Node) -> tuple[Node, ...]:
        return (lowered[node.source].node,) if isinstance(node, Input) and node.source in inside else node.inputs

    joined: dict[Node, Node] = {}
    for node in walk(outputs, inputs):
        match node, [joined[x] for x in inputs(node)]:
            case Input() | Assume(), [value]:
                joined[node] = value
            case Input() as outside, _:
                joined[node] = replace(described(outside), is_state=outside.source in states)
            case _, operands:
                joined[node] = node.on(*operands)
    conditions = dict.fromkeys(node.condition for node in joined if isinstance(node, Assume))
    return [joined[node] for node in outputs], list(conditions)


def _inputs_of(outputs: list[Node]) -> list[Op]:
    return [node.source for node in nodes_of(outputs) if isinstance(node, Input)]


def _back_to_frames(outputs: list[Node], frames: Mapping[Op, Lowered]) -> list[Op]:
    """The graph's inputs. One that is made of a frame comes after that frame, and after the steps between."""
    return walk(_inputs_of(outputs), lambda op: frames[op].reads if op in frames else ())


def _live_on_host(
    parts: Partition, block: Block, regions: Mapping[int, Region], captures: Mapping[Op, list[Op]]
) -> dict[Op, None]:
    """An ordered set of what the host computes or reads. Constants that only regions use are not in it."""
    own = set(parts.order)
    roots = [*block.results, *(op for op in block.ops if op.has_effect)]
    roots += [x for region in regions.values() for op in region.operands for x in with_sources(op)]
    live = walk(roots, lambda op: (*op.inputs, *captures.get(op, ())) if op in own and parts.is_on_host(op) else ())
    return {op: None for op in live if parts.is_on_host(op)}
