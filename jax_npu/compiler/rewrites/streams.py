"""Follows f32 inputs along the paths that bypass every dot, such as x in `x + layer(x)` or w in `w - rate * g`."""

from collections import Counter
from collections.abc import Collection
from functools import partial, reduce

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.groups import SPLICES
from jax_npu.compiler.hlo.locations import backward_ops
from jax_npu.compiler.hlo.program import Block, Op, Program, downstream, viewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.rewrites.editing import Editor

# The host adds up to this many dots' results itself. For a longer sum, copying them all would cost too much.
LONGEST_SUM_ON_HOST = 4


def f32_inputs(block: Block) -> set[Op]:
    """The f32 values that the block does not compute itself: its arguments, and the results of loops and the like."""
    own = set(block.ops)
    outside = [x for op in block.ops for x in op.inputs if x not in own]
    opaque = [op for op in block.ops if op.blocks or op.name == "result"]
    return {op for op in (*outside, *opaque) if op.dtype == F32 and op.name != "constant"}


def carried_ops(block: Block, backward: Collection[Op]) -> set[Op]:
    """The ops through which an f32 input reaches a result of the block, with no dot or norm on the way."""
    carrying = f32_inputs(block)
    for op in block.ops:
        if not (op.is_dot or op in backward or normalises(op)) and any(
            _passes(x, op) for x in op.inputs if x in carrying
        ):
            carrying.add(op)
    return carrying.intersection(walk(block.results, lambda op: () if op.is_dot or normalises(op) else op.inputs))


def _passes(x: Op, op: Op) -> bool:
    """Whether x becomes the op's data, and not a bias or a factor that is broadcast over it."""
    is_bias = op.name == "broadcast_in_dim" and len(x.shape) <= 1
    return op.name in SPLICES or (x.size >= op.size and not is_bias)


def normalises(op: Op) -> bool:
    """Whether the op scales whole rows by a root, as in `x * rsqrt(variance)` or `x / maximum(length, epsilon)`."""
    if op.name not in ("divide", "multiply"):
        return False
    factors = (viewed(x) for x in op.inputs if viewed(x).size < op.size)
    sources = walk(factors, lambda x: () if x.is_dot or x.name == "reduce" else x.inputs)
    return any(x.name in ("power", "rsqrt", "sqrt") for x in sources) and any(x.name == "reduce" for x in sources)


def add_changes_apart(program: Program) -> None:
    """Turns a long `((x + a) + b) + ...` that is returned into `x + (a + b + ...)`, where a and b come from dots.

    The device can then return one sum of all the changes, and the host adds x to it in f32.
    """
    for block in program.blocks():
        dots = [op for op in block.ops if op.is_dot]
        if len(dots) <= LONGEST_SUM_ON_HOST:
            continue
        carried, after_a_dot = carried_ops(block, backward_ops(block.ops)), downstream(block.ops, dots)
        sums = {op for op in carried & after_a_dot if op.name == "add" and op.dtype == F32}
        read = {x for op in carried - sums for x in op.inputs}.union(block.results)
        added: dict[Op, list[Op]] = {}
        for op in (op for op in block.ops if op in sums and op in read):
            terms = _terms(op, sums)
            changes = [x for x in terms if x in after_a_dot and x not in carried]
            if len(changes) > LONGEST_SUM_ON_HOST and not any(map(_is_scaled_by_a_number, changes)):
                added[op] = _sum_apart(Editor(program, op), op, changes, [x for x in terms if x not in changes])
            sums.remove(op)  # The host has this sum now, so a later one starts from it.
        block.ops = [new for op in block.ops for new in (*added.get(op, ()), op)]


def add_gradients_apart(program: Program) -> None:
    """Turns a backward pass's `(g + a) + b` into `g + (a + b)`, where a and b come from its dots and g does not.

    The device then returns one sum. One by one, a or b might underflow on the way to the host, although it is no loss.
    """
    for block in program.blocks():
        if not (backward := backward_ops(block.ops)):
            continue
        after_a_dot = downstream(block.ops, (op for op in backward if op.is_dot))
        sums = {op for op in backward & after_a_dot if op.name == "add" and op.dtype == F32}
        reads = Counter([*block.results, *(x for op in block.all_ops() for x in op.inputs)])
        partial_sums = {x for op in sums for x in op.inputs if x in sums and reads[x] == 1}
        added: dict[Op, list[Op]] = {}
        for op in (op for op in block.ops if op in sums and op not in partial_sums):
            terms = _terms(op, partial_sums | {op})
            changes, others = [x for x in terms if x in after_a_dot], [x for x in terms if x not in after_a_dot]
            if len(changes) > 1 and others:
                add = partial((editor := Editor(program, op)).add, hlo.add)
                reduce(add, others, reduce(add, changes))
                added[op] = editor.finish_as(op)
        block.ops = [new for op in block.ops for new in (*added.get(op, ()), op)]


def _terms(total: Op, sums: Collection[Op]) -> list[Op]:
    """The terms of a chain of sums, first to last. A chain continues through one operand of each sum."""
    terms = []
    while total in sums:
        total, term = total.inputs if total.inputs[0] in sums else total.inputs[::-1]
        terms.append(term)
    return [total, *reversed(terms)]


def _is_scaled_by_a_number(change: Op) -> bool:
    """Whether it is like an integrator's `step * slope`, which may be too small for f16."""
    return change.name in ("divide", "multiply") and any(viewed(x).size == 1 for x in change.inputs)


def _sum_apart(editor: Editor, total: Op, changes: list[Op], others: list[Op]) -> list[Op]:
    add = partial(editor.add, hlo.add)
    change = changes[0]
    for term in changes[1:]:
        change = add(change, term)
    change.waives_precision = True
    for term in others:
        change = add(term, change)
    return editor.finish_as(total)
