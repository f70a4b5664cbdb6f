"""Turns the program's ops into a region's nodes. Each op has one rule, which both decides and lowers."""

from jax_npu.compiler.lowering import contraction, elementwise, gathers, indexing, movement, pool_gradients, reduction  # noqa: F401
from jax_npu.compiler.lowering.rules import RULES, Lowered, Operands, lower

__all__ = ["RULES", "Lowered", "Operands", "lower"]
