"""Splits a program, given its weights, into regions and the host ops around them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jax_npu.compiler.hlo.program import Block, Op, Program, trip_count, with_sources
from jax_npu.compiler.ir.graph import Unsupported, walk
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.compiler.lowering import Lowered, lower
from jax_npu.compiler.lowering.state import State, states_of
from jax_npu.compiler.plan import cost
from jax_npu.compiler.plan.building import RegionBuilder
from jax_npu.compiler.plan.frames import frame_steps, widenings
from jax_npu.compiler.plan.partition import Partition, partition
from jax_npu.compiler.plan.region import Region, Schedules
from jax_npu.compiler.plan.rounding.ends import follow_results
from jax_npu.compiler.plan.rounding.exactness import cancelling_ops, exact_dots, small_dots_before_jumps
from jax_npu.compiler.plan.weights.fold import Evaluate, decided_by
from jax_npu.compiler.plan.weights.operands import Weights
from jax_npu.compiler.request import Request


@dataclass
class Plan:
    program: Program
    fixed: set[Op]  # The ops that only weights decide: constants, resident arguments, derived weights, and views.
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
                inner = trip_count(step)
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

    def __init__(self, request: Request, values: Mapping[int, np.ndarray], evaluate: Evaluate) -> None:
        """`values` has at least the arguments that the request binds as constants."""
        self.program = program = request.source.program
        self.magnitudes, weights = request.binding.magnitudes, Weights(request, values, evaluate)
        self.residents, self.fixed, self.backward = weights.residents, weights.fixed, weights.backward
        operands, varying = weights.operands, [op for op in program.main.all_ops() if op not in self.fixed]
        self.states = states_of(program.main, operands)
        self.widened = widenings((op for op in varying if op not in self.backward), operands.known, self.fixed)
        self.lowered: dict[Op, Lowered] = {}
        self.unsupported = exact_dots(program)
        for op in varying:
            try:
                self.lowered[op] = lower(op, operands)
            except Unsupported as reason:
                self.unsupported |= {op: str(reason), **reason.culprits}
        self.builder = RegionBuilder(
            lowered=self.lowered,
            fixed=self.fixed,
            of_weights=decided_by(program, self.fixed),
            main=program.main,
            backward=self.backward,
            states=self.states,
            target=request.target,
            why_too_small=cost.judge(program, request.target, request.options.min_region_flops),
        )

    def plan(self, excluded: Mapping[Op, str]) -> Plan:
        """Plans the program. `excluded` has the ops that must stay on the host, each with its reason."""
        plan = Plan(self.program, self.fixed, self.states, reasons=self.unsupported | dict(excluded))
        plan.backward, plan.arguments = self.backward, set(self._schedule(plan, self.program.main))
        for number, region in enumerate(plan.regions):
            region.name = f"region_{number}"
        return plan

    def ranges(self, plan: Plan) -> dict[int, list[tuple[float, float | None]]]:
        """For each resident weight, the lowest and highest `Magnitudes` that give the same plan. None is no limit."""
        read = {x.source.index for region in plan.regions for x in region.residents if not x.derivation}
        ranges = {i: [(x.low, x.high if x.high < np.inf else None) for x in self.residents[i]] for i in read}
        return ranges | {
            i: [(0, None), (HALF_MAX, None)] for i, (_, most) in self.magnitudes.items() if most >= HALF_MAX
        }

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
        views = {op for state in self.states.values() if state.block is block for op in state.views}
        while True:
            lowered = {op: self.lowered[op] for op in varying if op not in plan.reasons}
            parts = partition(block, lowered, captures, views, self.backward)
            frames = frame_steps({op: self.widened[op] for op in varying if op in self.widened}, lowered)
            regions, rejected = self._regions(block, parts, frames)
            if not rejected:
                break
            plan.reasons |= rejected
        plan.reasons |= parts.reasons

        stages: dict[int, list[Op | Region]] = defaultdict(list)
        on_host = _live_on_host(parts, block, regions)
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
        self, block: Block, parts: Partition, frames: Mapping[Op, Lowered]
    ) -> tuple[dict[int, Region], dict[Op, str]]:
        """The region of each stage, or else ops to send back to the host."""
        members = defaultdict(list)
        for op in parts.order:
            if op in parts.members:
                members[parts.members[op]].append(op)
        regions, rejected = {}, {}
        for stage, ops in members.items():
            try:
                regions[stage] = self.builder.build(block, parts, ops, frames)
            except Unsupported as reason:
                movable = {*parts.members, *parts.repeated, *(frames.keys() - self.widened.keys())}
                known = {op: why for op, why in reason.culprits.items() if op in movable}
                dots = [op for op in ops if op.is_dot]
                rejected.update(known or dict.fromkeys(dots or ops, str(reason)))
        return regions, rejected


def _live_on_host(parts: Partition, block: Block, regions: Mapping[int, Region]) -> dict[Op, None]:
    """An ordered set of what the host computes or reads. Constants that only regions use are not in it."""
    own, captures = set(parts.order), parts.captures
    roots = [*block.results, *(op for op in block.ops if op.has_effect)]
    roots += [x for region in regions.values() for op in region.operands for x in with_sources(op)]
    live = walk(roots, lambda op: (*op.inputs, *captures.get(op, ())) if op in own and parts.is_on_host(op) else ())
    return {op: None for op in live if parts.is_on_host(op)}
