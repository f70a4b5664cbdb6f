"""What the tests of passes share."""

import itertools
import textwrap

from jax_npu.compiler.ir.builders import resident
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.ops import Input, Magnitude, Magnitudes
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.ir.verify import verify
from jax_npu.compiler.plan.pipeline import passes
from jax_npu.target import Target

PASSES = dict(passes(Target()))
_serials = itertools.count(1)


def given(*shape, dtype=F32, **known):
    """A new input, which no rewrite takes for another of the same type."""
    return Input(shape, next(_serials), dtype, **known)


def resident_weights(*shape):
    return resident(given(*shape), shape, Magnitudes(Magnitude(0.25), Magnitude(1)))


def after(step, *outputs):
    """Runs one rule, or the pass of this name, and verifies the graph before and after."""
    verify(outputs)
    counted = rewrite(list(outputs))  # Equal nodes merge, and each gets its number of users.
    result = PASSES[step](counted) if isinstance(step, str) else rewrite(counted, step)
    verify(result)
    return result


def assert_prints(outputs, text):
    assert printed(outputs) == textwrap.dedent(text).strip().splitlines()


def assert_unchanged(step, *outputs):
    assert _described(after(step, *outputs)) == _described(rewrite(list(outputs)))


def _described(outputs):
    """The printed graph, and what that leaves out: which input is which, and which nodes are the outputs."""
    nodes = nodes_of(outputs)
    return printed(outputs), [x.source for x in nodes if isinstance(x, Input)], [*map(nodes.index, outputs)]
