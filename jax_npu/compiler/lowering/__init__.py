"""From the program's ops to a region's nodes. One rule an op both decides and lowers; one file a family of ops."""

from jax_npu.compiler.lowering import contraction, elementwise, indexing, movement, reduction  # noqa: F401
from jax_npu.compiler.lowering.rules import RULES, Operands, Recipe, lower

__all__ = ["RULES", "Operands", "Recipe", "lower"]
