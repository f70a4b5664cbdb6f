"""The pipeline: from a program and its weights to regions, and the host ops around them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler import cost, integers
from jax_npu.compiler.duplicates import merge_index_arithmetic
from jax_npu.compiler.exactness import Exactness
from jax_npu.compiler.fold import Evaluate, fixed_ops, fold
from jax_npu.compiler.graph import Node, Unsupported, nodes_of
from jax_npu.compiler.loops import trip_count, unroll_layers
from jax_npu.compiler.lowering import RULES, Operands, Recipe, lower
from jax_npu.compiler.partition import OUTSIDE_REGIONS, Partition, partition
from jax_npu.compiler.passes import optimise
from jax_npu.compiler.program import Block, Op, Program, walk, with_sources
from jax_npu.compiler.read import read_program
from jax_npu.compiler.region import Region, Schedules
from jax_npu.compiler.types import FLOATS, HALF_MAX

_NO_WORK = ("broadcast_in_dim", "constant", "convert", "reshape", "result", "transpose")


@dataclass
class Plan:
    program: Program
    fixed: set[Op]
    limit: float
    schedules: Schedules = field(default_factory=dict)
    reasons: dict[Op, str] = field(default_factory=dict)  # Why each op on the host is there.
    arguments: set[Op] = field(default_factory=set)  # Those that the host program reads.
    cheap_dots: set[Op] = field(default_factory=set)  # They are on the host by design, as for rotary angles.

    def steps(self, block: Block | None = None, trips: int = 1) -> Iterator[tuple[Op | Region, int]]:
        """Every host op and region in the order that they run, with how often that is, as far as is known."""
        for step in self.schedules[block or self.program.main]:
            yield step, trips
            if isinstance(step, Op):
                inner = trip_count(step) if step.name == "while" else None
                for body in step.blocks:
                    yield from self.steps(body, trips * (1 if inner is None else inner))

    @property
    def regions(self) -> list[Region]:
        return [step for step, _ in self.steps() if isinstance(step, Region)]

    @property
    def seeds_on_host(self) -> list[Op]:
        """Not those that only the weights decide, nor the few products that make angles and the like."""
        seeds = [op for op, _ in self.steps() if isinstance(op, Op) and op.name in cost.SEEDS and op not in self.fixed]
        return [op for op in seeds if op not in self.cheap_dots]


def prepare(module: ir.Module) -> Program:
    """The part of the pipeline that needs no weights."""
    program = read_program(module)
    if any(op.name == "while" for op in program.main.all_ops()):
        program.main = unroll_layers(program.main)
    merge_index_arithmetic(program.main)
    return program


def smallest_region(program: Program, min_flops: int | None) -> int:
    if min_flops is not None:
        return min_flops
    is_eager = sum(op.name not in _NO_WORK for op in program.main.all_ops()) == 1
    return cost.LONE_OP_FLOPS if is_eager else 0


def may_offload(program: Program, min_flops: int | None) -> bool:
    """A quick test that needs no weights. If it fails, no plan would have a region."""
    seeds = [op for op in program.main.all_ops() if op.name in cost.SEEDS]
    flops = sum(map(cost.flops, seeds))
    if not seeds or flops < smallest_region(program, min_flops):
        return False
    operands = sum(x.nbytes for op in seeds for x in op.inputs)
    return min_flops is not None or not cost.why_not_worth_a_call(flops, 0, operands)


class Planner:
    """Folds and lowers once. Then it plans, as often as ops have to be sent back to the host."""

    def __init__(
        self,
        program: Program,
        weights: Mapping[int, np.ndarray],
        state: frozenset[int],
        evaluate: Evaluate,
        min_flops: int | None,
    ) -> None:
        self.program, self.min_flops = program, min_flops
        self.smallest = smallest_region(program, min_flops)
        self.state = [program.main.arguments[index] for index in state]
        self.fixed = fixed_ops(program, weights)

        varying = [op for op in program.main.all_ops() if op not in self.fixed]
        wanted = [x for op in varying if op.name in RULES for x in op.inputs if x in self.fixed and x.dtype]
        layers = [x for op in varying if op.name in cost.SEEDS for x in op.inputs if x in self.fixed]
        steps = {x: found for x in layers if x.dtype in FLOATS and (found := integers.dequantisation(x))}
        known = fold(program, [*wanted, *(x for s in steps.values() for x in integers.needed_by(s))], weights, evaluate)
        operands = Operands(known, {x: integers.integers_of(found, known) for x, found in steps.items()})
        self.recipes: dict[Op, Recipe] = {}
        self.unsupported: dict[Op, str] = {}
        for op in varying:
            try:
                self.recipes[op] = lower(op, operands)
            except Unsupported as reason:
                self.unsupported |= {op: str(reason), **reason.culprits}

    def plan(self, excluded: Mapping[Op, str], limit: float = HALF_MAX) -> Plan:
        """`excluded` gives ops that must stay on the host, and why. The device takes inputs that are below `limit`."""
        plan = Plan(self.program, self.fixed, limit, reasons=self.unsupported | dict(excluded))
        plan.arguments = set(self._schedule(plan, self.program.main, self.state))
        for number, region in enumerate(plan.regions):
            region.name = f"region_{number}"
        return plan

    def _schedule(self, plan: Plan, block: Block, state: list[Op]) -> list[Op]:
        """Adds the block to the plan, and returns what it reads but does not compute."""
        captures = {
            op: [
                x
                for inner in op.blocks
                for x in self._schedule(plan, inner, inner.arguments)
                if x not in inner.arguments
            ]
            for op in block.ops
            if op.blocks
        }
        quantising = {x for op in block.ops if op in self.recipes for x in self.recipes[op].covers}
        exact = Exactness(block, self.fixed, quantising)
        plan.cheap_dots |= exact.cheap_dots
        while True:
            recipes = {op: self.recipes[op] for op in block.ops if op not in plan.reasons and op not in self.fixed}
            parts = partition(exact, recipes, captures, state)
            regions, rejected = self._regions(parts, plan.limit)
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
            stages[stage] += [*(op for op in region.inputs if op.build and op not in parts.host_stage), region]
        plan.schedules[block] = [step for stage in sorted(stages) for step in stages[stage]]
        own = set(parts.order)
        return [op for op in on_host if op not in own and not op.build]

    def _regions(self, parts: Partition, limit: float) -> tuple[dict[int, Region], dict[Op, str]]:
        """The region of each stage, or else ops to send back to the host."""
        members = defaultdict(list)
        for op in parts.order:
            if op in parts.members:
                members[parts.members[op]].append(op)
        regions, rejected = {}, {}
        for stage, ops in members.items():
            try:
                results = [op for op in ops if parts.needed_by[op] - {stage} and not parts.is_on_host(op)]
                regions[stage] = self._region(ops, results, parts.repeated, limit)
            except Unsupported as reason:
                known = {op: why for op, why in reason.culprits.items() if op in parts.members or op in parts.repeated}
                seeds = [op for op in ops if op.name in cost.SEEDS]
                rejected.update(known or dict.fromkeys(seeds or ops, str(reason)))
        return regions, rejected

    def _region(self, ops: list[Op], results: list[Op], repeated: set[Op], limit: float) -> Region:
        inside = repeated.union(ops)
        outputs, conditions = _join([self.recipes[op].node for op in results], self.recipes, inside)
        flops = sum(cost.flops(op) for op in ops if op.name in cost.SEEDS)
        self._require_worth(flops, _inputs_of(outputs), results, ops)
        outputs = optimise(outputs, limit)
        inputs = _inputs_of(outputs)
        inside.update(x for op in ops for x in self.recipes[op].covers if x not in inputs)
        original = walk(results, lambda op: op.inputs if op in inside or op in self.fixed else ())
        given = {*inside, *self.fixed, *inputs, *conditions}
        extras = [op for op in original if op not in given]
        weights = [op for op in original if op.name == "argument" and op in self.fixed]
        return Region(ops, results, outputs, inputs, conditions, extras, weights, flops)

    def _require_worth(self, flops: int, inputs: list[Op], results: list[Op], ops: list[Op]) -> None:
        if not flops or not inputs:
            raise Unsupported(OUTSIDE_REGIONS)
        if flops < self.smallest and self.min_flops is None:
            raise Unsupported("a program of one op, as eager code sends, needs 1 GFLOP; see JAX_NPU_MIN_REGION_FLOPS")
        if flops < self.smallest:
            raise Unsupported(f"its region has {flops:,} FLOPs, and JAX_NPU_MIN_REGION_FLOPS is {self.smallest:,}")
        crossing = sum(op.nbytes for op in inputs + results)
        weights = sum(x.nbytes for op in ops if op.name in cost.SEEDS for x in op.inputs if x in self.fixed)
        if self.min_flops is None and (reason := cost.why_not_worth_a_call(flops, crossing, weights)):
            raise Unsupported(reason)


def _join(outputs: list[Node], recipes: Mapping[Op, Recipe], inside: set[Op]) -> tuple[list[Node], list[Op]]:
    """One graph from the recipes of the ops `inside`, and the conditions that it assumes."""

    def inputs(node: Node) -> tuple[Node, ...]:
        source = node.attrs["source"] if node.op == "input" else None
        return (recipes[source].node,) if source in inside else node.inputs

    joined: dict[Node, Node] = {}
    for node in walk(outputs, inputs):
        below = [joined[x] for x in inputs(node)]
        joined[node] = below[0] if below and node.op in ("input", "assume") else node.on(*below)
    conditions = dict.fromkeys(node.attrs["source"] for node in joined if node.op == "assume")
    return [joined[node] for node in outputs], list(conditions)


def _inputs_of(outputs: list[Node]) -> list[Op]:
    return [node.attrs["source"] for node in nodes_of(outputs) if node.op == "input"]


def _live_on_host(
    parts: Partition, block: Block, regions: Mapping[int, Region], captures: Mapping[Op, list[Op]]
) -> dict[Op, None]:
    """An ordered set of what the host computes or reads. Constants that only regions use are not in it."""
    own = set(parts.order)
    roots = [*block.results, *(op for op in block.ops if op.has_effect)]
    roots += [x for region in regions.values() for op in region.operands for x in with_sources(op)]
    live = walk(roots, lambda op: (*op.inputs, *captures.get(op, ())) if op in own and parts.is_on_host(op) else ())
    return {op: None for op in live if parts.is_on_host(op)}
