"""Makes a mixture of experts cost what its chosen experts cost, however it is spelled.

Each spelling becomes `x[tiles, rows, inputs] @ stack[experts of the tiles]`, which `hlo.dots.picked_from` knows.
"""

from jax_npu.compiler.hlo.program import Op, Program, upstream
from jax_npu.compiler.rewrites.editing import replace_ops
from jax_npu.compiler.rewrites.experts.gathered import of_gathered_weights
from jax_npu.compiler.rewrites.experts.ragged import of_ragged_groups


def group_by_expert(program: Program) -> None:
    operands: list[Op] = []

    def rule(op: Op) -> list[Op] | None:
        if op.name != "dot_general" or not all(x.size for x in (op, *op.inputs)):
            return None
        inputs, grouped = op.inputs, of_ragged_groups(program, op) or of_gathered_weights(program, op)
        operands.extend(inputs if grouped else ())
        return grouped

    replace_ops(program, rule)
    if operands:
        _drop_unread(program, operands)


def _drop_unread(program: Program, roots: list[Op]) -> None:
    """Drops what only led to the roots, such as a matrix for each token. It would mislead the guess of weights."""
    reads, dropped = program.main.reads(), dict[Op, list[Op]]()
    for op in reversed(upstream(roots)):
        if not (reads[op] or op.has_effect or op.blocks):
            reads.subtract(op.inputs)
            dropped[op] = []
    for block in program.blocks():
        block.substitute(dropped)
