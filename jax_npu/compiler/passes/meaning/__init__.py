"""Keeps Intel's compiler from changing what a graph means.

Several of its passes match more graphs than their rewrite is right for. Each rule here names such a pass by its source
file in Intel's npu_compiler, and writes an equal graph that the pass does not match. tests/conformance/meaning.py shows
with the compiler itself that each rewritten graph gets a blob of its own.
"""

from functools import partial

from jax_npu.compiler.ir.graph import rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.fit.shapes import merge_moved_axes
from jax_npu.compiler.passes.meaning import fences, forms
from jax_npu.target import Target


def keep(outputs: list[Node], target: Target) -> list[Node]:
    for_target = (partial(rule, target=target) for rule in (forms.unalign_constant_channels, fences.fence_operands))
    return rewrite(outputs, *forms.RULES, merge_moved_axes, *for_target)  # `long_sum_by_rows` makes a transpose.
