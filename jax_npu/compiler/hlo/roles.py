"""Tells a program's weights from its data, by how its dots use each argument.

A *kernel* is an argument that a dot applies to data. The *model* is the pytree argument that has the most kernels and
no data. A wrong guess of a kernel costs only time, but the model is compiled in, so it takes stronger evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from jax_npu.compiler.hlo.dots import flops_of, has_batch_axes, picked_from, whole_operands
from jax_npu.compiler.hlo.groups import EXCERPTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Op, Program, downstream, upstream, viewed
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS, NARROW, long_axes

_UNPACKING = {"and", "bitcast_convert", "shift_left", "shift_right_arithmetic", "shift_right_logical"}
_DEQUANTISING = _UNPACKING | SUMS | SCALINGS | {"concatenate", "convert", "negate", "or", "xor"}
_INDEXING = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}  # Where the indices start among the inputs.
_FEWEST_WORDS = 64  # A random key is shifted too.
_MOST_LEVELS = 256


@dataclass(frozen=True)
class Roles:
    """Each field has the numbers of some arguments."""

    kernels: set[int]
    model: set[int]  # The model's leaves, except those that the program updates.
    # Only matmuls read matrices, and tables are only looked up. Both gain little as constants.
    matrices: dict[int, int]  # With the number of weights in each, since an element may pack several.
    tables: set[int]
    keys: set[int]  # The small arrays that decode quantised weights: tables of levels, and the indices of groups.
    words: set[int]  # These may be weights even if they are wide integers, since they pack, shift or decode levels.


@dataclass
class _Uses:
    kernels: set[Op] = field(default_factory=set)
    certain: set[Op] = field(default_factory=set)  # The kernels that count towards making their tree the model.
    data: set[Op] = field(default_factory=set)
    under_roots: set[Op] = field(default_factory=set)  # The variances of a batch norm are among these.
    operands: dict[Op, Op] = field(default_factory=dict)  # What a layer reads, and the largest argument in it.


def roles_of(program: Program, signature: Signature, known: Collection[int]) -> Roles:
    """The `known` arguments are weights for sure."""
    arguments, ops = program.main.arguments, list(program.main.all_ops())
    trees = {arguments[i]: name for name, leaves in signature.groups.items() if len(leaves) > 1 for i in leaves}
    certain = {arguments[index] for index in known}
    decoding = _decoding(program, trees, certain)
    uses = _uses_of(program, trees, certain, decoding)
    if not uses.kernels:  # One tree may hold both the weights and the data, so each leaf is taken alone.
        uses = _uses_of(program, {}, certain, decoding := _decoding(program, {}, certain))
        uses.certain.clear()

    keys = _keys(decoding) & set(arguments)
    parts = _parts_of_kernels(program, uses, decoding)
    words = _packed(program) | parts | {op for op in upstream(decoding) if op in trees or op in certain}
    candidates = {*filter(can_be_weight, arguments), *words} - _updated(program, signature)
    names = _model_trees(uses, trees)
    model = {op for op in candidates if trees.get(op) in names}
    # If next to none of the FLOPs depend on other arguments, the model's tree holds the data too.
    fed = downstream(ops, (op for op in (*arguments, *program.carries()) if op not in model))
    if sum(flops_of(op) for op in fed if op.is_dot) <= 0.1 * sum(flops_of(op) for op in ops if op.is_dot):
        model = set()
    matrices, tables = _plainly_used(program, candidates - keys, model | certain)
    return Roles(
        kernels={op.index for op in (uses.kernels | parts) & candidates},
        model={op.index for op in model},
        matrices={op.index: size for op, size in matrices.items()},
        tables={op.index for op in tables},
        keys={op.index for op in keys},
        words={op.index for op in words},
    )


def can_be_weight(op: Op) -> bool:
    """Token ids, counters and random keys are not weights. Narrow integers and floats may be."""
    return op.dtype is not None and (op.dtype in FLOATS or op.dtype.itemsize == 1)


def is_plain(op: Op) -> bool:
    """Whether a region can read a weight as it is stored."""
    return op.dtype in FLOATS or op.dtype.name in NARROW


def _packed(program: Program) -> set[Op]:
    """The integer matrices among the arguments whose bits the program takes apart."""
    unpacking = (op for op in program.main.all_ops() if op.name in _UNPACKING)
    sources = {viewed(op.inputs[0], EXCERPTS) for op in unpacking}.intersection(program.main.arguments)
    return {op for op in sources if op.dtype.kind in "iu" and op.size >= _FEWEST_WORDS}


def _codes(program: Program) -> set[Op]:
    """The arguments that may hold a quantised matrix."""
    matrices = (op for op in program.main.arguments if op.dtype and len(long_axes(op.shape)) > 1)
    return {op for op in matrices if op.dtype.itemsize == 1} | _packed(program)


def _is_made_of(op: Op, arguments: set[Op]) -> bool:
    """Whether it depends on some of these arguments, and on no others."""
    found = {x for x in upstream([op]) if x.name == "argument"}
    return bool(found) and found <= arguments


def _parts_of_kernels(program: Program, uses: _Uses, decoding: set[Op]) -> set[Op]:
    """The arguments of each quantised kernel that takes wide integers or a look-up to make, as `(q - zero) * s` does.

    The device can do neither, so the host would make the whole matrix in each call unless all of them are weights.
    An integer that picks rows, such as a token id or a position, stays data.
    """

    def values(op: Op) -> tuple[Op, ...]:
        return op.inputs if op.name in _DEQUANTISING or op in decoding else op.inputs[: op.name in EXCERPTS]

    picks = (op for op in program.main.all_ops() if op.name in _INDEXING and op not in decoding)
    indices = upstream((x for op in picks for x in op.inputs[_INDEXING[op.name] :]), lambda op: op.is_dot)
    allowed, codes = set(program.main.arguments).difference(indices, uses.data), _codes(program) & uses.kernels
    parts = set()
    for ops in (walk([operand], values) for operand, largest in uses.operands.items() if largest in codes):
        arguments = allowed.intersection(ops)
        if not decoding.isdisjoint(ops) or not all(map(can_be_weight, arguments)):
            parts |= arguments
    return parts


def _decoding(program: Program, trees: Mapping[Op, str], known: set[Op]) -> set[Op]:
    """The gathers that decode quantised weights, such as `scales[groups]` and `table[codes]`. Others look data up."""
    arguments, codes = program.main.arguments, _codes(program)
    owners: dict[Op, set[object]] = {op: {None if op in known else trees.get(op, op)} for op in arguments}
    quantised = {owner for op in codes for owner in owners[op]}
    owners |= {op: {op} for op in program.carries()}
    found = set()
    for op in program.main.all_ops():
        owners[op] = {op} if op.blocks else set().union(*(owners[x] for x in op.inputs))
        if op.name == "gather" and _is_table(op.inputs[0]) and _is_made_of(op.inputs[1], codes):
            found.add(op)  # The codes and their table may be separate arguments.
            owners[op] = owners[op.inputs[1]]
        elif len(owners[op]) > 1:
            owners[op] = {op}
        elif op.name == "gather" and owners[op] & quantised and (owners[op.inputs[0]] or _is_table(op.inputs[0])):
            found.add(op)
    return found


def _is_table(op: Op) -> bool:
    return op.size <= _MOST_LEVELS and len(long_axes(op.shape)) == 1


def _keys(decoding: Collection[Op]) -> set[Op]:
    """What the table of each such gather is made from, or else its indices if they are a vector."""
    tables = (op.inputs[0] for op in decoding if _is_table(op.inputs[0]))
    indices = (op.inputs[1] for op in decoding if not _is_table(op.inputs[0]))
    return set(upstream([*tables, *(op for op in indices if len(long_axes(op.shape)) == 1)]))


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


def _uses_of(program: Program, trees: Mapping[Op, str], known: set[Op], decoding: set[Op]) -> _Uses:
    uses, first = _Uses(), list[tuple[Op, Op, Op]]()
    computed = set(program.carries())  # The activations: what follows a layer, a look-up or a loop.
    source = {op: op for op in program.main.arguments}  # For any other op, the largest argument that it is made from.
    sizes = {op: op.size for op in source}  # How much of that argument the op holds, which may be one layer of a stack.
    for op in program.main.all_ops():
        sources = [source[x] for x in whole_operands(op) if x in source]
        follows = not computed.isdisjoint(whole_operands(op))
        # A product within one tree, as in a merged adapter, is still a part of that tree.
        is_layer = op.is_dot and len({trees.get(x, x) for x in sources}) > 1
        looks_up = op.name == "gather" and op.inputs[1] in source and op not in decoding
        if op.is_dot and not _may_read_keys(op):
            uses.operands |= {x: source[x] for x in whole_operands(op) if x in source}
        if is_layer:
            first.append((op, sources[0], sources[1]))
        elif op.is_dot and follows and sources and (op.name != "convolution" or op.inputs[1] in source):
            uses.kernels.update(sources)
            uses.certain.update([] if _may_read_keys(op) else sources)
        elif looks_up and trees.get(sources[0]) != trees.get(sources[-1]):
            uses.data.add(source[op.inputs[1]])
        elif op.name in ("rsqrt", "sqrt") and not follows:
            uses.under_roots.update(sources)
        if (stack := picked_from(op)) and stack in source:  # Every expert's scales would be copied in each call.
            uses.kernels.update(x for x in upstream([stack]) if x.name == "argument")
        if follows or is_layer or op.blocks or looks_up:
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


def _plainly_used(program: Program, candidates: set[Op], model: set[Op]) -> tuple[dict[Op, int], set[Op]]:
    """The candidates that only matmuls and look-ups read, each with its number of weights, and those without a matmul.

    They may pass through views on the way, and through any op of the model alone if they are its largest array.
    """
    viewing = {op: op for op in candidates}
    of_model, sizes = set(model), {op: op.size for op in candidates}
    readers: dict[Op, set[str]] = defaultdict(set)
    for op in program.main.all_ops():
        if not op.blocks and of_model.issuperset(op.inputs):
            of_model.add(op)
        sources = [x for x in op.inputs if x in viewing]
        largest = max((viewing[x] for x in sources), key=lambda x: (x.dtype != bool, x.size), default=None)
        for x in sources:
            scales = op.name in ("multiply", "subtract") and op.dtype in FLOATS and viewing[x].dtype.name in NARROW
            is_view = (scales or (op.name in EXCERPTS and x is op.inputs[0])) and x.name != "broadcast_in_dim"
            if viewing[x] is largest and (is_view or (op in of_model and not op.is_dot)):
                viewing[op] = viewing[x]
            else:
                readers[viewing[x]].add("dot_general" if op.picks_experts else op.name)
                sizes[viewing[x]] = max(sizes[viewing[x]], x.size if op.is_dot or op.picks_experts else 0)
    others = {op: names - {"dynamic_slice", "gather"} for op, names in readers.items()}
    matrices = {op: sizes[op] for op in others if others[op] == {"dot_general"}}
    return matrices, {op for op in others if not others[op]}
