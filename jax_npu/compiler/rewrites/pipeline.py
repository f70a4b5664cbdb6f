"""Reads a module, and runs the rewrites on it in order."""

from collections.abc import Callable, Mapping

from jax.extend.mlir import ir

from jax_npu import config
from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.dumps import dump
from jax_npu.compiler.hlo.printer import printed
from jax_npu.compiler.hlo.program import Block, Op, Program
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.rewrites import (
    barriers,
    branches,
    counted_loops,
    duplicates,
    experts,
    integer_dots,
    invariants,
    loops,
    picks,
    recurrences,
    resizes,
    streams,
)
from jax_npu.compiler.rewrites.caches import integer_caches, restacking, row_writes

# Each changes the program in place. Op numbers are stored, so what it makes must not depend on the order of a set.
REWRITES: dict[str, Callable[[Program], None]] = {
    "free-weights-of-barriers": barriers.free_weights,
    "unroll-layers": loops.unroll_layers,
    "free-activations-of-barriers": barriers.free_activations,
    "selects-to-scatters": row_writes.selects_to_scatters,
    "write-in-place": restacking.write_in_place,
    "convert-before-writes": integer_caches.convert_before_writes,
    "hoist-invariant-dots": invariants.hoist_invariant_dots,
    "merge-equal-values": duplicates.merge_equal_values,
    "scale-before-integer-dots": integer_dots.scale_before_integer_dots,
    "group-by-expert": experts.group_by_expert,
    "hoist-input-projections": recurrences.hoist_input_projections,
    "waive-precision-of-resizes": resizes.waive_precision_of_resizes,
    "add-changes-apart": streams.add_changes_apart,
    "add-gradients-apart": streams.add_gradients_apart,
    "pick-rows-first": picks.pick_rows_first,
}
# An exported model has no host for loops and branches. They go last, since some rewrites take work out of a loop.
FOR_EXPORT = REWRITES | {
    "select-among-branches": branches.select_among_branches,
    "unroll-loops": counted_loops.unroll_all,
    "merge-values-of-trips": duplicates.merge_equal_values,
}


def prepare(module: ir.Module, rewrites: Mapping[str, Callable[[Program], None]] = REWRITES) -> Program:
    """The part of the pipeline that needs no weights."""
    program, is_debugged = read_program(module), config.DEBUG.get()
    folder = config.DUMP_DIR.get() if is_debugged else None
    text = printed(program) if folder else []
    history = ["# as read", *text]
    for name, run in rewrites.items():
        try:
            with falling_back_on_a_crash(f"the rewrite {name}", graph=text):
                run(program)
                if is_debugged:
                    _verify(program.main, set())
        except Unsupported:  # The program may be half rewritten, but the module is as JAX gave it.
            return read_program(module)
        if folder and (after := printed(program)) != text:
            history += ["", f"# after {name}", *(text := after)]
    if folder:
        dump(folder, read_signature(module).name, {".program.txt": history})
    return program


def _verify(block: Block, outside: set[Op]) -> None:
    """Raises an error if an op or a result reads an op that does not come before it, in its block or one around it."""
    ready = outside.union(block.arguments)
    for op in block.ops:
        if not ready.issuperset(op.inputs):
            raise ValueError(f"an input of {op} does not come before it")
        for inner in op.blocks:
            _verify(inner, ready)
        ready.add(op)
    if not ready.issuperset(block.results):
        raise ValueError("a block returns an op that it does not have")
