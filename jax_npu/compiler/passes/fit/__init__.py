"""Rewrites what Intel's compiler refuses, or is slow to compile, into forms that it takes."""

from collections.abc import Callable

from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target


def passes(target: Target) -> list[tuple[str, Callable[[list[Node]], list[Node]]]]:
    return []
