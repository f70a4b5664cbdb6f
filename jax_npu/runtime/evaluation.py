"""Runs parts of a program on the host, outside any call."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.hlo.write import part_module
from jax_npu.compiler.ir.graph import walk
from jax_npu.jax_bridge.host import HostExecutable


def evaluate(module: ir.Module, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    signature = read_signature(module)
    return HostExecutable(module, signature.arguments, signature.results)(arguments)


def evaluator(program: Program, ops: Sequence[Op]) -> Callable[[Mapping[int, np.ndarray]], list[np.ndarray]] | None:
    """A function from the arguments to the values of `ops`. None if they lie in or after a loop, branch or effect."""
    needed = walk(ops, lambda op: op.inputs)
    arguments = [op for op in needed if op.name == "argument"]
    if any(op.blocks or op.has_effect for op in needed) or not set(program.main.arguments).issuperset(arguments):
        return None
    executable = HostExecutable(part_module(program, arguments, ops), arguments, ops)
    return lambda values: executable([values[op.index] for op in arguments])
