"""Decides which ops of a block run on the device.

A block runs in stages: host ops, a region, host ops, a region, and so on. Each op takes the first stage at which its
inputs are ready. So there is no cycle, and there are as few regions as the host ops between them allow.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from jax_npu.compiler.hlo.groups import LAYOUTS, LOGIC, PICKS, SENSITIVE, VIEWS, WRITES
from jax_npu.compiler.hlo.program import Block, Op
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import BOOL
from jax_npu.compiler.lowering import Lowered
from jax_npu.compiler.lowering.gathers import gathers_points
from jax_npu.compiler.plan.rounding.returns import returnable

HOST = -1
OUTSIDE_REGIONS = "it does not lie between the dots or convolutions of one region"
AFTER_THE_DOTS = "it comes after the last dot, so it stays in f32"
ALSO_IN_F32 = "its value is also needed in f32, so the host repeats it"
_STARTS_BACKWARD = "it starts a backward pass, whose small values need f32 until they are scaled"

# The results of these ops never cross to or from a region. The host and each region compute their own copy.
_ALWAYS_REPEATED = WRITES | {"broadcast_in_dim"}
_SHRINKING = PICKS | {"reduce"}
_SPREADING = VIEWS | LOGIC  # A mask is copied to the device while it is small, and these ops expand it there.


@dataclass
class Partition:
    order: list[Op]  # The block's ops and the helper ops that lowering adds, inputs first.
    lowered: Mapping[Op, Lowered]  # The ops that the device could compute.
    captures: Mapping[Op, list[Op]]  # What each loop or branch reads from outside.
    members: dict[Op, int] = field(default_factory=dict)  # The stage of each op that runs on the device.
    repeated: set[Op] = field(default_factory=set)
    # The stage of each op that the host computes in f32 from a region's dots. One that is also a member runs on both.
    recomputed: dict[Op, int] = field(default_factory=dict)
    host_stage: dict[Op, int] = field(default_factory=dict)
    needed_by: defaultdict[Op, set[int]] = field(default_factory=lambda: defaultdict(set))  # Stages, or HOST.
    reasons: dict[Op, str] = field(default_factory=dict)  # Why ops that can be lowered stay on the host.

    def is_on_host(self, op: Op) -> bool:
        """Whether the host computes the op, if it needs it."""
        return op not in self.members or op in self.recomputed


def partition(
    block: Block, lowered: Mapping[Op, Lowered], captures: Mapping[Op, list[Op]], views: set[Op], backward: set[Op]
) -> Partition:
    """Places a block's ops. A region takes the `views` of a state for itself, since the device has all of the state."""
    own = set(block.ops)

    def needs(op: Op) -> list[Op]:
        lowered_op = lowered.get(op)
        added = [*lowered_op.reads, *lowered_op.conditions] if lowered_op else captures.get(op, [])
        return [*op.inputs, *added] if op in own else []

    own |= {x for lowered_op in lowered.values() for x in lowered_op.reads + lowered_op.conditions if x.build}
    order = [op for op in walk(block.ops, needs) if op in own]
    result = _grow_downstream(Partition(order, lowered, captures), views)
    epilogue = result.members.keys() - _feeding(result)
    unwanted = dict.fromkeys(_expanding(result, epilogue), AFTER_THE_DOTS)
    # A final gather stays on the host. A loss's ignored labels may be out of range, and each call would fall back.
    unwanted |= {op: AFTER_THE_DOTS for op in epilogue if gathers_points(op)}
    if unwanted:
        lowered = {op: lowered_op for op, lowered_op in lowered.items() if op not in unwanted}
        result = _grow_downstream(Partition(order, lowered, captures), views)
    result.reasons = unwanted

    _grow_upstream(result, block, backward)
    return result


def _needs_on_device(op: Op, lowered_op: Lowered) -> tuple[Op, ...]:
    """The values that the lowered op reads, and those that the original ops read if the call falls back."""
    return (*lowered_op.reads, *(x for y in (op, *lowered_op.covers) for x in y.inputs if x not in lowered_op.covers))


def _grow_downstream(result: Partition, views: set[Op]) -> Partition:
    """A region takes its dots and convolutions, and whatever follows from them without a pass through the host."""
    on_host: dict[Op, int] = defaultdict(int)  # The first stage whose host ops can read each op...
    on_device: dict[Op, int] = defaultdict(int)  # ...and the first whose region can.
    computed_in: dict[Op, int] = {}
    for op in result.order:
        inputs = (*op.inputs, *result.captures.get(op, ()))
        result.host_stage[op] = on_host[op] = on_device[op] = max((on_host[x] for x in inputs), default=0)
        if not (lowered_op := result.lowered.get(op)):
            continue
        ready = [on_device[x] for x in _needs_on_device(op, lowered_op)] + [on_host[x] for x in lowered_op.conditions]
        stage = max(ready, default=0)
        follows = op.is_dot or any(computed_in.get(x) == stage for x in (*lowered_op.reads, *op.inputs))
        if follows:
            computed_in[op] = stage
        if op.name in _ALWAYS_REPEATED or op in views or (op.dtype == BOOL and (follows or op.name in _SPREADING)):
            result.repeated.add(op)
            on_device[op] = stage
        elif follows:
            result.members[op] = on_device[op] = stage
            on_host[op] = stage + 1
    return result


def _feeding(result: Partition) -> set[Op]:
    """The dots on the device, and the ops that lead to one in their own region."""
    stages: dict[Op, set[int]] = defaultdict(set)  # For each op, the stages in which it feeds a dot.
    for op in reversed(result.order):
        if op in result.members:
            stages[op] = {result.members[op]} if op.is_dot else stages[op] & {result.members[op]}
        for x in result.lowered[op].reads if op in result.members or op in result.repeated else ():
            stages[x] |= stages[op]
    return {op for op in stages if stages[op]}


def _expanding(result: Partition, epilogue: set[Op]) -> set[Op]:
    """The last ops that are over twice as large as what the region gives them, such as `concatenate([cache, row])`."""
    produced: dict[Op, int] = defaultdict(int)  # The elements that the region would return if the host did the op.
    for op in filter(result.lowered.__contains__, result.order):
        produced[op] = sum(x.size if x in result.members else produced[x] for x in op.inputs)
    computed_on: set[Op] = set()
    for op in reversed(result.order):
        if op in computed_on or (op in result.members and op.name not in (*VIEWS, "concatenate", "pad")):
            computed_on.update((op, *op.inputs))
    return {op for op in epilogue - computed_on if op.size > 2 * produced[op]}


def _grow_upstream(result: Partition, block: Block, backward: set[Op]) -> None:
    """Finds which regions need each op, and whether the host does. A region takes the ops that only it needs.

    The host takes only `returnable` values from a region, and computes the others from those.
    """
    feeding, lowered = _feeding(result), result.lowered
    on_device = [op for op in result.order if op in result.members or op in result.repeated]
    returned = returnable(block, on_device, feeding, backward)
    read: dict[Op, int] = defaultdict(int)  # How many elements of each op are read.
    for op in result.order:
        for x in set(op.inputs):
            read[x] += op.size if op.name in _SHRINKING else x.size

    needed_by = result.needed_by
    for op in (*block.results, *(op for op in block.ops if op.has_effect)):
        needed_by[op].add(HOST)
    for op in reversed(result.order):
        if not needed_by[op]:
            result.members.pop(op, None)
            continue
        if op in lowered and op not in result.members and op not in result.repeated:
            if reason := _why_not_pull_in(op, result, read, backward):
                result.reasons[op] = reason
            else:
                (result.members[op],) = needed_by[op]

        places = {result.members[op]} if op in result.members else needed_by[op] if op in result.repeated else {HOST}
        if (stage := result.members.get(op)) is not None and not op.is_dot and needed_by[op] != {stage}:
            if HOST in needed_by[op]:
                # If the host has the op's inputs anyway, as for the maximum in a softmax, the result need not cross.
                may_cross = op in returned and not all(HOST in needed_by[x] for x in lowered[op].reads)
            else:  # A later region may take what this one has rounded for its own dots.
                may_cross = op in returned or op in feeding
            if not may_cross:
                result.recomputed[op], places = stage, {HOST} | (needed_by[op] & {stage})
                result.reasons[op] = ALSO_IN_F32 if stage in places else AFTER_THE_DOTS
                if stage not in places:
                    del result.members[op]
        for x in (*op.inputs, *result.captures.get(op, ())) if HOST in places else ():
            needed_by[x].add(HOST)
        if stages := places - {HOST}:
            for x in _needs_on_device(op, lowered[op]):
                needed_by[x] |= stages
            for x in lowered[op].conditions:
                needed_by[x].add(HOST)


def _why_not_pull_in(op: Op, result: Partition, read: Mapping[Op, int], backward: set[Op]) -> str | None:
    """Why an op that comes before a region's first dots stays on the host, or None if the region takes it."""
    needed_by = result.needed_by[op]
    if len(needed_by) > 1 or HOST in needed_by or gathers_points(op):
        return OUTSIDE_REGIONS
    if op.name in SENSITIVE or op.dtype == BOOL:
        return "its input is exact on the host, and rounding it could change the result"
    if op in backward and op.name not in LAYOUTS:
        return _STARTS_BACKWARD
    # Shrink an input on the host, so that less crosses. An embedding table then needs no copy on the device.
    source = op.inputs[0]
    is_part_of_a_norm = op.name == "reduce" and source in result.lowered
    elements = op.size if op.name == "gather" else read[source]
    if op.name in _SHRINKING and not is_part_of_a_norm and elements <= source.size / 2:
        return "its result is cheaper to copy to the device than its input"
    return None
