"""Turns the program's ops into a region's nodes. Each op has one rule, which both decides and lowers."""

from jax_npu.compiler.lowering import (  # noqa: F401
    choices,
    contraction,
    elementwise,
    exact_floats,
    exact_movement,
    exact_reductions,
    exact_scatters,
    gathers,
    indexing,
    integers,
    movement,
    pool_gradients,
    reduction,
)
from jax_npu.compiler.lowering.exact import holder_of, lower_exactly
from jax_npu.compiler.lowering.rules import RULES, Lowered, Operands, lower

__all__ = ["RULES", "Lowered", "Operands", "holder_of", "lower", "lower_exactly"]
