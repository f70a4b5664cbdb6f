"""Rewrites what Intel's compiler refuses, or is slow to compile, into forms that it takes."""

from collections.abc import Callable

from jax_npu.compiler.ir.graph import rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.fit import attention, norms, windows
from jax_npu.compiler.passes.normalise import simplify
from jax_npu.target import Target


def passes(target: Target) -> list[tuple[str, Callable[[list[Node]], list[Node]]]]:
    rules = (*simplify.RULES, *norms.RULES, windows.as_matmul, attention.in_blocks)
    return [("fit-the-compiler", lambda outputs: rewrite(outputs, *rules))]
