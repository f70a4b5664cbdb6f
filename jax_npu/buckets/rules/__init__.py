"""One rule for each primitive that a varying axis may reach. Any other is an error."""

from jax_npu.buckets.rules import apart, control, indexing, merging, movement, reductions, softmax, windows
from jax_npu.buckets.rules.table import RULES, Op, Unpaddable

__all__ = [
    "RULES",
    "Op",
    "Unpaddable",
    "apart",
    "control",
    "indexing",
    "merging",
    "movement",
    "reductions",
    "softmax",
    "windows",
]
