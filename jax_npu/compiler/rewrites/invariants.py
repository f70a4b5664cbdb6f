"""Moves the dots that a loop does not change before the loop, such as a decoder's projections of the encoder's output.

If the loop may make no trip, they move into a branch that runs only if the loop's test passes at the start.
Keys and values that a loop does not change are also transposed before it, into the layout that its dots read.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import axes_of
from jax_npu.compiler.hlo.program import Block, Op, Program, after_dots, downstream, trip_count, upstream
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.hlo.types import constant, tensor_type, with_shape
from jax_npu.compiler.ir.types import FLOATS, I32, long_axes
from jax_npu.compiler.rewrites.editing import Editor, drop_unread, redirect

_MOST_BYTES = 2e9  # What has moved out of one loop is held until the loop ends.
_NARROW_VIEWS = ("reshape", "slice", "transpose")  # Unlike a broadcast, these give no more than they read.


def hoist_invariant_dots(program: Program) -> None:
    for block in [*program.blocks()[1:], program.main]:  # Inner loops come first.
        for loop in [op for op in block.ops if op.name == "while" and trip_count(op) not in (0, 1)]:
            block.substitute({loop: [*_hoist(program, loop), loop]})
            block.substitute({loop: [*_lay_out(program, loop), loop]})


def _hoist(program: Program, loop: Op) -> list[Op]:
    """Rewrites the loop's body, and returns the ops that must now run before the loop."""
    condition, body = loop.blocks
    is_entered = trip_count(loop) is not None
    if not is_entered and any(op.is_opaque for op in condition.ops):
        return []
    varying = downstream(body.ops, [*body.arguments, *(op for op in body.ops if op.is_opaque)])
    if not (values := _values_to_hoist(body, [op for op in body.ops if op not in varying])):
        return []

    # A branch would hide from folding that weights alone decide a value, so such a value gets none.
    guarded = [] if is_entered else _of_data(program, values)
    plain = [op for op in values if op not in guarded]
    copies: dict[Op, Op] = {}
    before = _copied(body, plain, copies)
    hoisted = {op: copies[op] for op in plain}
    if guarded:
        branch = Block([], _copied(body, guarded, copies), [copies[op] for op in guarded])
        before += _if_entered(program, loop, branch)
        hoisted.update(zip(guarded, before[-len(guarded) :], strict=True))
    redirect(body, hoisted)
    live = set(upstream([*body.results, *(op for op in body.ops if op in varying), *_read_by_inner_blocks(body)]))
    body.ops = [op for op in body.ops if op in live]
    return before


def _lay_out(program: Program, loop: Op) -> list[Op]:
    """Returns ops for before the loop that transpose the unchanging operands of its batched dots.

    The NPU reads an operand without moving it if its axes are (batch, free, summed): (heads, rows, features) for keys,
    and (heads, features, rows) for values. The body gets the inverse transpose, which cancels against the dot's own.
    """
    body = loop.blocks[1]
    own = {*body.arguments, *body.ops}
    shown: dict[Op, Op] = {}  # For each of the body's views of a value from outside, that value.
    for op in body.ops:
        if op.name in _NARROW_VIEWS and (source := shown.get(op.inputs[0], op.inputs[0])) not in own:
            shown[op] = source
    dots = [op for op in body.ops if op.name == "dot_general" and axes_of(op, 0).batch]
    outside = [source for dot in dots for x in dot.inputs if (source := shown.get(x, x)) not in own]
    if not outside:
        return []

    # Weights are left alone, since their device copies have a layout of their own.
    data, room = set(_of_data(program, outside)), _MOST_BYTES
    before, copies, moved = list[Op](), dict[Op, Op](), dict[tuple[Op, tuple[int, ...]], Op]()
    for dot, side in ((dot, side) for dot in dots for side in (0, 1)):
        x, axes = dot.inputs[side], axes_of(dot, side)
        order, long = (*axes.batch, *axes.free, *axes.inner), [*long_axes(x.shape)]
        is_laid_out = x not in shown and [axis for axis in order if axis in long] == long
        if shown.get(x, x) not in data or x.dtype not in FLOATS or is_laid_out:
            continue
        if (x, order) not in moved:
            if x.nbytes > room:
                continue
            room -= x.nbytes
            before += _copied(body, [x], copies)
            early, late = Editor(program, dot), Editor(program, dot)
            inverse = [order.index(axis) for axis in range(len(order))]
            moved[x, order] = late.transpose(early.transpose(copies.get(x, x), order), inverse)
            before += early.ops
            body.substitute({dot: [*late.ops, dot]})
        dot.inputs = (*dot.inputs[:side], moved[x, order], *dot.inputs[side + 1 :])
    drop_unread(body, copies)
    return before


def _read_by_inner_blocks(body: Block) -> list[Op]:
    return [x for op in body.ops for inner in op.blocks for x in inner.reads()]


def _values_to_hoist(body: Block, invariant: Sequence[Op]) -> list[Op]:
    """The last invariant values after a dot, as many as memory allows. What only repeats one stays in the loop."""
    after_a_dot = after_dots(invariant)
    compact: set[Op] = set()
    for op in filter(after_a_dot.__contains__, invariant):
        inputs = [x for x in op.inputs if x in after_a_dot]
        is_wider = len(op.types) != 1 or sum(x.size for x in inputs) < op.size
        if op.is_dot or (compact.issuperset(inputs) and not is_wider):
            compact.add(op)
    moved = after_a_dot.intersection(upstream(compact, lambda op: op not in after_a_dot))
    reads = body.reads()
    reads.subtract(x for op in moved for x in op.inputs)
    values, room = [], _MOST_BYTES
    for op in (op for op in invariant if op in moved and reads[op] and op.dtype is not None):
        if op.nbytes <= room:
            values.append(op)
            room -= op.nbytes
    return values


def _of_data(program: Program, values: Sequence[Op]) -> list[Op]:
    """The values that depend on data: on a dot that mixes two of the function's arguments, unlike `w + a @ b`."""
    main = program.main
    groups = read_signature(program.module).groups
    trees: dict[Op, set[object]] = {main.arguments[i]: {name} for name, leaves in groups.items() for i in leaves}
    ops = list(main.all_ops())
    for op in ops:
        trees[op] = set().union(*(trees.get(x, ()) for x in op.inputs))
    layers = (op for op in ops if op.blocks or (op.is_dot and len(trees[op]) > 1))
    data = downstream(ops, [*layers, *program.carries()])
    return [op for op in values if op in data]


def _copied(block: Block, values: Collection[Op], copies: dict[Op, Op]) -> list[Op]:
    """Copies of the block's ops that lead to these values, but for those in `copies`, which gains the new ones."""
    own = set(block.ops).difference(copies)
    ops = [op for op in upstream(values, lambda op: op not in own) if op in own]
    for op in ops:
        copies[op] = replace(op, inputs=tuple(copies.get(x, x) for x in op.inputs))
    return [copies[op] for op in ops]


def _if_entered(program: Program, loop: Op, branch: Block) -> list[Op]:
    """Ops whose last are the branch's results if the loop makes a trip, and otherwise zeros that nothing reads."""
    condition, types = loop.blocks[0], [op.types[0] for op in branch.results]
    copies = dict(zip(condition.arguments, loop.inputs, strict=True))
    test = _copied(condition, condition.results, copies)

    def build(passes: ir.Value) -> Any:
        case = hlo.CaseOp(types, hlo.convert(tensor_type((), I32), passes), 2)
        for region in case.regions:
            with ir.InsertionPoint(region.blocks.append()):
                hlo.return_([hlo.broadcast_in_dim(t, hlo.convert(with_shape(t, ()), constant(0)), []) for t in types])
        return case.results[0]

    editor = Editor(program, loop)
    editor.add(build, copies.get(condition.results[0], condition.results[0]))
    case = next(op for op in editor.ops if op.blocks)
    case.blocks = case.blocks[0], branch
    return test + editor.ops
