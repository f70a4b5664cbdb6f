"""Reads a module, and runs the rewrites on it in order."""

from jax.extend.mlir import ir

from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.hlo.program import Program
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.rewrites.duplicates import merge_index_arithmetic
from jax_npu.compiler.rewrites.integer_dots import scale_before_integer_dots
from jax_npu.compiler.rewrites.loops import unroll_layers
from jax_npu.compiler.rewrites.picks import pick_rows_first
from jax_npu.compiler.rewrites.recurrences import hoist_input_projections
from jax_npu.compiler.rewrites.resizes import waive_precision_of_resizes
from jax_npu.compiler.rewrites.row_writes import selects_to_scatters
from jax_npu.compiler.rewrites.streams import add_changes_apart, add_gradients_apart


def prepare(module: ir.Module) -> Program:
    """The part of the pipeline that needs no weights."""
    program = read_program(module)
    try:
        with falling_back_on_a_crash("preparing the program"):
            if any(op.name == "while" for op in program.main.all_ops()):
                program.main = unroll_layers(program.main)
            selects_to_scatters(program)
            merge_index_arithmetic(program.main)
            scale_before_integer_dots(program)
            hoist_input_projections(program)
            waive_precision_of_resizes(program)
            add_changes_apart(program)
            add_gradients_apart(program)
            pick_rows_first(program)
    except Unsupported:  # The program may be half rewritten, but the module is as JAX gave it.
        return read_program(module)
    return program
