"""Cuts a long attention into blocks of queries.

Intel's compiler takes minutes to search for a tiling of scores that are far larger than the NPU's local memory.
"""

from functools import cache
from itertools import product

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, reshape, take_ranges
from jax_npu.compiler.ir.node import Node

_MOST_SCORES = 4096 * 4096  # A head with more scores than this is cut. Blocks cost about a tenth more to run.
_SCORES_OF_A_BLOCK = 9216 * 256  # Larger blocks compile slowly. Smaller ones run slowly.
_ALIGNMENT = 64  # A block has a multiple of this many queries.


def in_blocks(node: Node) -> Node | None:
    """Attends with one head and a few queries at a time. Each query still sees all keys, so no sum changes."""
    if not isinstance(node, ops.Attention):
        return None
    (batch, heads, tokens, _), keys = node.shape, node.keys.shape[2]
    rows = max(1, _SCORES_OF_A_BLOCK // keys // _ALIGNMENT) * _ALIGNMENT
    if tokens * keys <= _MOST_SCORES or tokens <= rows:
        return None
    cut = cache(take_ranges)  # Heads that share a constant mask must share its blocks, or each would get a copy.

    def block(x: Node, *leading: range) -> Node:
        """Slices the leading axes of x, except those along which it is broadcast."""
        return cut(x, tuple(leading[i] if i < len(leading) and n > 1 else range(n) for i, n in enumerate(x.shape)))

    def attend(*place: range) -> Node:
        shared = block(node.keys, *place[:2]), block(node.values, *place[:2])
        return ops.Attention(block(node.queries, *place), *shared, node.bias and block(node.bias, *place), node.is_mask)

    spans = [range(start, min(start + rows, tokens)) for start in range(0, tokens, rows)]
    each_head = product(*([range(i, i + 1) for i in range(count)] for count in (batch, heads)))
    return reshape(concat([concat([attend(*head, span) for span in spans], 2) for head in each_head], 1), node.shape)
