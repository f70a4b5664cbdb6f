"""Turns `cond` and `switch` into selects, for an exported model. It then computes every branch in each call."""

from functools import partial

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.types import compare, constant
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.rewrites.editing import Editor, redirect


def select_among_branches(program: Program) -> None:
    for block in [*program.blocks()[1:], program.main]:  # Inner blocks come first.
        cases = {op for op in block.ops if op.name == "case" and not op.has_effect}
        ops, chosen = list[Op](), dict[Op, Op]()
        for op in block.ops:
            case = op.holder
            if op in cases:
                ops += (step for branch in op.blocks for step in branch.ops)
            if case not in cases:
                ops.append(op)
            elif len(op.types) == 1:
                # A branch may return the result of an earlier `case` as it is.
                index, *values = (chosen.get(x, x) for x in (*case.inputs, *(b.results[op.index] for b in case.blocks)))
                editor, chosen[op] = Editor(program, case), values.pop()  # The last branch takes any other index.
                for number, value in enumerate(values):
                    chosen[op] = editor.add(partial(_select, number), index, value, chosen[op])
                ops += editor.ops
        if cases:
            block.ops = ops
            redirect(block, chosen)


def _select(number: int, index: ir.Value, value: ir.Value, other: ir.Value) -> ir.Value:
    return hlo.select(compare(index, constant(number, I32), "EQ"), value, other)
