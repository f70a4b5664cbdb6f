"""Chooses, among equal forms, the one that Intel's schedule for the platform runs soonest."""

from collections.abc import Callable

from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target


def passes(target: Target) -> list[tuple[str, Callable[[list[Node]], list[Node]]]]:
    return []
