"""Compares one rewrite of the program with the original, on XLA:CPU. No check at run time could see a wrong one."""

from collections import Counter

import jax
import pytest

from jax_npu.compiler.hlo.printer import printed
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.hlo.write import Writer, module_of
from jax_npu.compiler.rewrites.pipeline import REWRITES
from jax_npu.jax_bridge import tracing
from jax_npu.jax_bridge.host import HostExecutable
from support import assert_close


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def after(rewrite, module):
    """The program after the named rewrite. Ops hash by address, so a second run shows if a set's order matters."""
    programs = read_program(module), read_program(module)
    for program in programs:
        REWRITES[rewrite](program)
    assert printed(programs[0]) == printed(programs[1])
    return programs[0]


def compared(rewrite, function, *calls, tolerance=0, parts=list):
    """Asserts that the rewrite keeps the function's results, for each tuple of arguments. Returns the program.

    The tolerance is relative to the largest element in each of the results' `parts`.
    """
    module, leaves = tracing.lower(jax.jit(function, keep_unused=True), calls[0], {})
    program = after(rewrite, module)
    main = program.main
    rewritten = module_of(program, Writer(), main.arguments, main.ops, main.results)
    runs = [HostExecutable(each, main.arguments, main.results) for each in (rewritten, module)]
    for arguments in calls:
        assert len(leaves) == len(jax.tree.leaves(arguments))
        assert_close(*(parts(run(jax.tree.leaves(arguments))) for run in runs), tolerance)
    return program


def count(program):
    return Counter(op.name for op in program.main.all_ops())
