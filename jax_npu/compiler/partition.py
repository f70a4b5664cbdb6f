"""Decides which ops of a block run on the device.

A block runs in stages: host ops, a region, host ops, a region, and so on. Each op takes the first stage at which its
inputs are ready. So there is no cycle, and there are as few regions as the host ops between them allow.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from jax_npu.compiler.cost import SEEDS
from jax_npu.compiler.exactness import JUMPS, Exactness
from jax_npu.compiler.lowering import Recipe
from jax_npu.compiler.program import VIEWS, Block, Op, walk
from jax_npu.compiler.types import BOOL, FLOATS

HOST = -1
OUTSIDE_REGIONS = "it does not lie between the dots or convolutions of one region"

# A region never takes or returns these. It does them again for its own use, as the host does for its own.
_ALWAYS_REPEATED = ("broadcast_in_dim", "dynamic_update_slice", "scatter")
# These magnify the rounding of their input, so they run on the device only if it has rounded that input already.
_SENSITIVE = ("cosine", "sine", *JUMPS)
_SHRINKING = ("dynamic_slice", "gather", "reduce", "slice")
# A mask crosses before these have spread it over all heads.
_SPREADING = (*VIEWS, "and", "not", "or")


@dataclass
class Partition:
    order: list[Op]  # The block's ops and the helpers that recipes add, inputs first.
    members: dict[Op, int] = field(default_factory=dict)  # The stage of each op that runs on the device.
    repeated: set[Op] = field(default_factory=set)
    # Members that no region returns. The host computes them again in f32 if it, or another region, needs them.
    recomputed: set[Op] = field(default_factory=set)
    host_stage: dict[Op, int] = field(default_factory=dict)
    needed_by: defaultdict[Op, set[int]] = field(default_factory=lambda: defaultdict(set))  # Stages, or HOST.
    reasons: dict[Op, str] = field(default_factory=dict)  # Why ops that have a recipe stay on the host.

    def is_on_host(self, op: Op) -> bool:
        """Whether the host computes the op, if it needs it."""
        return op not in self.members or op in self.recomputed


def partition(
    exact: Exactness, recipes: Mapping[Op, Recipe], captures: Mapping[Op, list[Op]], state: Collection[Op]
) -> Partition:
    """`captures` is what each loop or branch reads from outside. `state` is the arguments that the block updates."""
    block, own = exact.block, set(exact.block.ops)
    reasons = {op: reason for op, reason in exact.only_on_host().items() if op in recipes}
    recipes = {op: recipes[op] for op in block.ops if op in recipes and op not in reasons}

    def needs(op: Op) -> list[Op]:
        recipe = recipes.get(op)
        added = [*recipe.reads, *recipe.conditions] if recipe else captures.get(op, [])
        return [*op.inputs, *added] if op in own else []

    own |= {x for recipe in recipes.values() for x in recipe.reads + recipe.conditions if x.build}
    order = [op for op in walk(block.ops, needs) if op in own]
    result = _grow_downstream(order, recipes, captures)
    epilogue = _epilogue(result, recipes)
    unwanted = dict.fromkeys(_expanding(result, epilogue, recipes), "its input is cheaper to copy back than its result")
    unwanted |= dict.fromkeys(
        _state_updates(result, epilogue, state), "it updates state, which keeps its precision here"
    )
    if unwanted:
        recipes = {op: recipe for op, recipe in recipes.items() if op not in unwanted}
        result = _grow_downstream(order, recipes, captures)
        epilogue = _epilogue(result, recipes)
    result.reasons = reasons | unwanted

    _mark_recomputed(result, exact.never_returned(result.members, epilogue), epilogue)
    _grow_upstream(result, block, recipes, captures)
    return result


def _mark_recomputed(result: Partition, reasons: dict[Op, str], epilogue: set[Op]) -> None:
    """What follows such an op and leads to no dot is computed by the host too, from the host's more exact value."""
    for op in result.order:
        if op in epilogue or op in result.repeated:
            reasons.update((op, reasons[x]) for x in op.inputs if x in reasons and op not in reasons)
        if op in result.members and op in reasons:
            result.recomputed.add(op)
            result.reasons[op] = reasons[op]
        elif op not in result.repeated:
            reasons.pop(op, None)


def _needs_on_device(op: Op, recipe: Recipe) -> tuple[Op, ...]:
    """What the recipe reads, and what the original ops do, in case the call is handed back."""
    return (*recipe.reads, *(x for y in (op, *recipe.covers) for x in y.inputs if x not in recipe.covers))


def _grow_downstream(order: list[Op], recipes: Mapping[Op, Recipe], captures: Mapping[Op, list[Op]]) -> Partition:
    """A region takes its dots and convolutions, and whatever follows from them without a pass through the host."""
    result = Partition(order)
    on_host: dict[Op, int] = defaultdict(int)  # The first stage whose host ops can read each op...
    on_device: dict[Op, int] = defaultdict(int)  # ...and the first whose region can.
    computed_in: dict[Op, int] = {}
    for op in order:
        inputs = (*op.inputs, *captures.get(op, ()))
        result.host_stage[op] = on_host[op] = on_device[op] = max((on_host[x] for x in inputs), default=0)
        if not (recipe := recipes.get(op)):
            continue
        stage = max(
            [0, *(on_device[x] for x in _needs_on_device(op, recipe)), *(on_host[x] for x in recipe.conditions)]
        )
        follows = op.name in SEEDS or any(computed_in.get(x) == stage for x in recipe.reads)
        if follows:
            computed_in[op] = stage
        if op.name in _ALWAYS_REPEATED or (op.dtype == BOOL and (follows or op.name in _SPREADING)):
            result.repeated.add(op)
            on_device[op] = stage
        elif follows:
            result.members[op] = on_device[op] = stage
            on_host[op] = stage + 1
    return result


def _epilogue(result: Partition, recipes: Mapping[Op, Recipe]) -> set[Op]:
    """The members that are no dot or convolution, and lead to none in their region."""
    stages: dict[Op, set[int]] = defaultdict(set)  # Those in which each op leads to a dot.
    for op in reversed(result.order):
        if op in result.members:
            stages[op] = {result.members[op]} if op.name in SEEDS else stages[op] & {result.members[op]}
        for x in recipes[op].reads if op in result.members or op in result.repeated else ():
            stages[x] |= stages[op]
    return {op for op in result.members if not stages[op]}


def _state_updates(result: Partition, epilogue: set[Op], state: Collection[Op]) -> set[Op]:
    """An optimiser's step is too small to show in half precision, and the squares of its gradients underflow."""
    holds_state = {op for op in state if op.dtype in FLOATS}
    for op in result.order:
        if (op in epilogue or op not in result.members) and not holds_state.isdisjoint(op.inputs):
            holds_state.add(op)
    updates = epilogue & holds_state
    for op in reversed(result.order):
        if op in updates and op.name not in VIEWS:
            updates.update(x for x in op.inputs if x in epilogue and x.name not in _SHRINKING + VIEWS)
    return updates


def _expanding(result: Partition, epilogue: set[Op], recipes: Mapping[Op, Recipe]) -> set[Op]:
    """Ops such as the concatenation of a new row to a cache, whose inputs are cheaper to copy out than their result."""
    produced: dict[Op, int] = defaultdict(int)  # The elements that the region would return if the host did the op.
    for op in filter(recipes.__contains__, result.order):
        produced[op] = sum(x.size if x in result.members else produced[x] for x in op.inputs)
    computed_on: set[Op] = set()
    for op in reversed(result.order):
        if op in computed_on or (op in result.members and op.name not in (*VIEWS, "concatenate", "pad")):
            computed_on.update((op, *op.inputs))
    return {op for op in epilogue - computed_on if op.size > 2 * produced[op]}


def _grow_upstream(
    result: Partition, block: Block, recipes: Mapping[Op, Recipe], captures: Mapping[Op, list[Op]]
) -> None:
    """Finds who needs each op. A region takes the ops that only it needs."""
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
        if op in recipes and op not in result.members and op not in result.repeated:
            if reason := _why_not_pull_in(op, recipes, needed_by[op], read):
                result.reasons[op] = reason
            else:
                (result.members[op],) = needed_by[op]

        places = {result.members[op]} if op in result.members else needed_by[op] if op in result.repeated else {HOST}
        if op in result.recomputed:
            places = {place if place in places else HOST for place in needed_by[op]}
            if places == {HOST}:
                del result.members[op]
        for x in (*op.inputs, *captures.get(op, ())) if HOST in places else ():
            needed_by[x].add(HOST)
        if stages := places - {HOST}:
            for x in _needs_on_device(op, recipes[op]):
                needed_by[x] |= stages
            for x in recipes[op].conditions:
                needed_by[x].add(HOST)


def _why_not_pull_in(op: Op, recipes: Mapping[Op, Recipe], needed_by: set[int], read: Mapping[Op, int]) -> str | None:
    if len(needed_by) > 1 or HOST in needed_by:
        return OUTSIDE_REGIONS
    if op.name in _SENSITIVE or op.dtype == BOOL:
        return "its input is exact on the host"
    # Even the table of an embedding, which could be a constant: the NPU would move all of it in every call.
    source = op.inputs[0]
    is_part_of_a_norm = op.name == "reduce" and source in recipes
    if (
        op.name in _SHRINKING
        and not is_part_of_a_norm
        and (op.size if op.name == "gather" else read[source]) <= source.size / 2
    ):
        return "its result is cheaper to copy to the device than its input"
    return None
