"""Tells a program's weights from its data, by how its dots use each argument.

A *kernel* is an argument that a dot applies to data. The *model* is the pytree argument that has the most kernels and
no data. A wrong guess of a kernel costs only time, but the model is compiled in, so it takes stronger evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from jax_npu.compiler.hlo.dots import flops_of, has_batch_axes, picked_from, whole_operands
from jax_npu.compiler.hlo.groups import EXCERPTS
from jax_npu.compiler.hlo.program import Op, Program, downstream, upstream
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS, NARROW, long_axes


@dataclass(frozen=True)
class Roles:
    """Each field has the numbers of some arguments."""

    kernels: set[int]
    model: set[int]  # The model's leaves, except those that the program updates.
    # Matrices reach matmuls as they are, and tables are only looked up. Both gain little as constants.
    matrices: set[int]
    tables: set[int]


@dataclass
class _Uses:
    kernels: set[Op] = field(default_factory=set)
    certain: set[Op] = field(default_factory=set)  # The kernels that count towards making their tree the model.
    data: set[Op] = field(default_factory=set)
    under_roots: set[Op] = field(default_factory=set)  # The variances of a batch norm are among these.


def roles_of(program: Program, signature: Signature, known: Collection[int]) -> Roles:
    """The `known` arguments are weights for sure."""
    arguments, ops = program.main.arguments, list(program.main.all_ops())
    trees = {arguments[i]: name for name, leaves in signature.groups.items() if len(leaves) > 1 for i in leaves}
    uses = _uses_of(program, trees, {arguments[index] for index in known})
    if not uses.kernels:  # One tree may hold both the weights and the data, so each leaf is taken alone.
        uses = _uses_of(program, {}, {arguments[index] for index in known})
        uses.certain.clear()

    candidates = set(filter(can_be_weight, arguments)) - _updated(program, signature)
    names = _model_trees(uses, trees)
    model = {op for op in candidates if trees.get(op) in names}
    # If next to none of the FLOPs depend on other arguments, the model's tree holds the data too.
    fed = downstream(ops, (op for op in (*arguments, *program.carries()) if op not in model))
    if sum(flops_of(op) for op in fed if op.is_dot) <= 0.1 * sum(flops_of(op) for op in ops if op.is_dot):
        model = set()
    return Roles(*({op.index for op in each} for each in (uses.kernels & candidates, model, *_plainly_used(program))))


def can_be_weight(op: Op) -> bool:
    """Token ids, counters and random keys are not weights. Narrow integers may be."""
    return op.dtype is not None and (op.dtype in FLOATS or op.dtype.name in (*NARROW, "bool"))


def _updated(program: Program, signature: Signature) -> set[Op]:
    """What cannot be a weight: `signature.replaced`, and all that reaches a result of its own type past no dot.

    Examples are a cache, and the `mean` in `return 0.9 * mean + 0.1 * x.mean(0)`.
    """
    results = defaultdict(list)
    for op in program.main.results:
        results[op.shape, op.dtype].append(op)

    def before(op: Op) -> tuple[Op, ...]:
        if op.name == "result":
            return op.inputs[0].inputs[op.index : op.index + 1] if op.inputs[0].name == "while" else ()
        return () if op.is_dot else op.inputs

    reached = (op for kind, each in results.items() for op in walk(each, before) if (op.shape, op.dtype) == kind)
    return {*reached, *(program.main.arguments[index] for index in signature.replaced)}


def _model_trees(uses: _Uses, trees: Mapping[Op, str]) -> set[str]:
    """The name of the model, with that of any tree of vectors that holds its batch norms' statistics."""
    with_data = {trees.get(op) for op in uses.data} | {None}
    counts = Counter(trees[op] for op in uses.certain if trees.get(op) not in with_data).most_common(2)
    if not counts or [count for _, count in counts[1:]] == [counts[0][1]]:
        return set()
    with_matrices = {name for op, name in trees.items() if len(long_axes(op.shape)) > 1}
    return {counts[0][0], *(trees[op] for op in uses.under_roots if trees.get(op) not in with_data | with_matrices)}


def _uses_of(program: Program, trees: Mapping[Op, str], known: set[Op]) -> _Uses:
    uses, first = _Uses(), list[tuple[Op, Op, Op]]()
    computed = set(program.carries())  # The activations: what follows a layer, a look-up or a loop.
    source = {op: op for op in program.main.arguments}  # For any other op, the largest argument that it is made from.
    sizes = {op: op.size for op in source}  # How much of that argument the op holds, which may be one layer of a stack.
    for op in program.main.all_ops():
        sources = [source[x] for x in whole_operands(op) if x in source]
        follows = not computed.isdisjoint(whole_operands(op))
        # A product within one tree, as in a merged adapter, is still a part of that tree.
        is_layer = op.is_dot and len({trees.get(x, x) for x in sources}) > 1
        if is_layer:
            first.append((op, sources[0], sources[1]))
        elif op.is_dot and follows and sources and (op.name != "convolution" or op.inputs[1] in source):
            uses.kernels.update(sources)
            uses.certain.update([] if _may_read_keys(op) else sources)
        elif op.name == "gather" and op.inputs[1] in source and trees.get(sources[0]) != trees.get(sources[-1]):
            uses.data.add(source[op.inputs[1]])
        elif op.name in ("rsqrt", "sqrt") and not follows:
            uses.under_roots.update(sources)
        if (stack := picked_from(op)) and stack in source:  # Every expert's scales would be copied in each call.
            uses.kernels.update(x for x in upstream([stack]) if x.name == "argument")
        if follows or is_layer or op.blocks or (op.name == "gather" and op.inputs[1] in source):
            computed.add(op)
        elif sources:
            largest = max((x for x in op.inputs if x in source), key=sizes.__getitem__)
            source[op], sizes[op] = source[largest], min(sizes[largest], op.size)
    _judge_first_layers(first, uses, trees, known)
    return uses


def _may_read_keys(dot: Op) -> bool:
    """With batch axes, a dot's operands may be keys and values, unless they are experts."""
    return has_batch_axes(dot) and not picked_from(dot)


def _judge_first_layers(layers: list[tuple[Op, Op, Op]], uses: _Uses, trees: Mapping[Op, str], known: set[Op]) -> None:
    """Decides which side of each `(dot, left argument, right argument)` is the kernel, and which is the data.

    Their other uses are ignored, since a backward pass multiplies both by activations, as if both were kernels.
    """
    in_first = {x for _, *both in layers for x in both}
    uses.kernels -= in_first
    uses.certain -= in_first
    with_kernels = {trees[op] for op in uses.kernels if op in trees}
    for dot, left, right in layers:
        sides = zip((left, right), dot.inputs, strict=True)
        likeness = [(x in known, trees.get(x) in with_kernels, len(operand.shape) == 2) for x, operand in sides]
        kernel, other = (left, right) if dot.name != "convolution" and likeness[0] > likeness[1] else (right, left)
        uses.kernels.add(kernel)
        uses.data.add(other)
        if not _may_read_keys(dot) and (dot.name == "convolution" or likeness[0] != likeness[1] or other not in trees):
            uses.certain.add(kernel)
    uses.kernels -= uses.data


def _plainly_used(program: Program) -> tuple[set[Op], set[Op]]:
    """The arguments that only matmuls and look-ups read, through views. The second set has those without a matmul."""
    viewing = {op: op for op in program.main.arguments if can_be_weight(op)}
    readers: dict[Op, set[str]] = defaultdict(set)
    for op in program.main.all_ops():
        for x in filter(viewing.__contains__, op.inputs):
            scales = op.name in ("multiply", "subtract") and op.dtype in FLOATS and viewing[x].dtype.name in NARROW
            if (scales or (op.name in EXCERPTS and x is op.inputs[0])) and x.name != "broadcast_in_dim":
                viewing[op] = viewing[x]
            else:
                readers[viewing[x]].add("dot_general" if op.picks_experts else op.name)
    others = {op: names - {"dynamic_slice", "gather"} for op, names in readers.items()}
    return {op for op in others if others[op] == {"dot_general"}}, {op for op in others if not others[op]}
