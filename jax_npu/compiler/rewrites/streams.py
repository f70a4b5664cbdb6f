"""Regroups sums such as `x + layer(x) + ...`, so that the device adds up the dots' results, and the host the rest."""

from collections.abc import Collection
from functools import partial, reduce

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.groups import SCALINGS
from jax_npu.compiler.hlo.locations import backward_ops
from jax_npu.compiler.hlo.program import Op, Program, after_dots, downstream, viewed
from jax_npu.compiler.hlo.streams import LONGEST_SUM_ON_HOST, carried_ops
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.rewrites.editing import Editor


def add_changes_apart(program: Program) -> None:
    """Turns a long `((x + a) + b) + ...` that is returned into `x + (a + b + ...)`, where a and b come from dots.

    The device can then return one sum of all the changes, and the host adds x to it in f32.
    """
    for block in program.blocks():
        if sum(op.is_dot for op in block.ops) <= LONGEST_SUM_ON_HOST:
            continue
        carried, after_a_dot = carried_ops(block, backward_ops(block.ops)), after_dots(block.ops)
        sums = {op for op in carried & after_a_dot if op.name == "add" and op.dtype == F32}
        read = {x for op in carried - sums for x in op.inputs}.union(block.results)
        for op in [op for op in block.ops if op in sums and op in read]:
            terms = _terms(op, sums)
            changes = [x for x in terms if x in after_a_dot and x not in carried]
            if len(changes) > LONGEST_SUM_ON_HOST and not any(map(_is_scaled_by_a_number, changes)):
                add = partial((editor := Editor(program, op)).add, hlo.add)
                total = reduce(add, changes)
                total.may_return_rounded = True
                for term in (x for x in terms if x not in changes):
                    total = add(term, total)
                block.substitute({op: editor.finish_as(op)})
            sums.remove(op)  # The host has this sum now, so a later one starts from it.


def add_gradients_apart(program: Program) -> None:
    """Turns a backward pass's `(g + a) + b` into `g + (a + b)`, where a and b come from its dots and g does not.

    The device then returns a + b. If it returned each, a tiny one would underflow, and the host would redo the call.
    """
    for block in program.blocks():
        if not (backward := backward_ops(block.ops)):
            continue
        after_a_dot = downstream(block.ops, (op for op in backward if op.is_dot))
        sums = {op for op in backward & after_a_dot if op.name == "add" and op.dtype == F32}
        reads = block.reads()
        partial_sums = {x for op in sums for x in op.inputs if x in sums and reads[x] == 1}
        for op in [op for op in block.ops if op in sums and op not in partial_sums]:
            terms = _terms(op, partial_sums | {op})
            changes, others = [x for x in terms if x in after_a_dot], [x for x in terms if x not in after_a_dot]
            if len(changes) > 1 and others:
                add = partial((editor := Editor(program, op)).add, hlo.add)
                reduce(add, others, reduce(add, changes))
                block.substitute({op: editor.finish_as(op)})


def _terms(total: Op, sums: Collection[Op]) -> list[Op]:
    """The terms of a chain of sums, first to last. A chain continues through one operand of each sum."""
    terms = []
    while total in sums:
        total, term = total.inputs if total.inputs[0] in sums else total.inputs[::-1]
        terms.append(term)
    return [total, *reversed(terms)]


def _is_scaled_by_a_number(change: Op) -> bool:
    """Whether it is like an integrator's `step * slope`, which may be too small for f16."""
    return change.name in SCALINGS and any(viewed(x).size == 1 for x in change.inputs)
