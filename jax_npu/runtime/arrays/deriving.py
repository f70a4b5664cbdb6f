"""Computes the weights that a program derives from its arrays, for their device copies."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler.hlo.groups import EXCERPTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Program
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.types import Derivation, without_repeats
from jax_npu.compiler.plan.weights.fold import fold
from jax_npu.compiler.plan.weights.integers import Dequantisation, integers_of, operands_of
from jax_npu.jax_bridge.host import HostExecutable, parse_module
from jax_npu.runtime.arrays.arranging import arranged

# For each part of `(levels - zero) * scale`, the steps that bear on it.
_STEPS = {"levels": EXCERPTS, "scale": EXCERPTS | SCALINGS}
_STEPS |= dict.fromkeys(("zero", "offset"), EXCERPTS | SCALINGS | SUMS)


def ports_of(copies: Iterable[Copy], program: Program, arguments: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """What these device copies hold."""
    return [arranged(copy, array_for(copy, program, arguments)) for copy in copies]


def array_for(copy: Copy, program: Program, arguments: Mapping[int, np.ndarray]) -> np.ndarray:
    """The array of which the copy is a view."""
    return _derived(copy.derivation, program, arguments) if copy.derivation else arguments[copy.argument]


def _derived(derivation: Derivation, program: Program, arguments: Mapping[int, np.ndarray]) -> np.ndarray:
    given = {program.main.arguments[index]: arguments[index] for index in derivation.arguments}
    steps = [program.ops[number] for number in derivation.steps]
    if derivation.part == "whole":
        return fold(program, steps[-1:], given, _evaluate)[steps[-1]]
    levels, wants_levels = steps[0], derivation.part == "levels"
    wanted = [*operands_of(steps, _STEPS[derivation.part]), *[levels] * wants_levels]
    values = fold(program, wanted, given, _evaluate)
    known = {levels: np.broadcast_to(np.float32(0), levels.shape)} | {op: values[op] for op in wanted}
    integers = integers_of(Dequantisation(derivation.kind, steps), known)
    assert integers
    if derivation.part == "offset":
        return np.broadcast_to(-without_repeats(integers.zero) * without_repeats(integers.scale), integers.zero.shape)
    return {"levels": integers.values, "scale": integers.scale, "zero": integers.zero}[derivation.part]


def _evaluate(module: ir.Module, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    return _compiled(str(module))(arguments)


@lru_cache(maxsize=64)
def _compiled(text: str) -> HostExecutable:
    """Each layer of a model has the same expression, and so has each new set of weights."""
    signature = read_signature(module := parse_module(text.encode()))
    return HostExecutable(module, signature.arguments, signature.results)
