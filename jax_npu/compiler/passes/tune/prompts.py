"""Quicker forms of masked attention with many queries, as in a language model's prompt."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import broadcast, concat, narrow, reshape, swap_last_axes
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.precision.masks import lowest_mask
from jax_npu.target import Target

_BLOCK = 256  # A block has a multiple of this many queries.
_MOST_BLOCKS = 4  # In one rewrite. The rule then applies to each block, and may split it again.
_MOST_WORK = 0.8  # Blocks pay if they leave at most this share of the scores.

# A group is the heads that share their keys and values. Below these sizes, attending to it alone adds more transfers
# than it saves. A group of one head has no copies of keys to save, so it needs more scores.
_FEWEST_TOKENS, _FEWEST_SCORES, _FEWEST_SCORES_OF_A_HEAD = 64, 192 * 256, 256 * 256
_MOST_GROUPS = 32  # Each adds to the compile time.
# Intel's compiler lays a matmul's result out as (1, rows / 4, 4, columns). A softmax in any other shape makes the
# scores pass through main memory before and after it.
_WIDTH = 4


def skip_hidden_keys(node: Node, target: Target) -> Node | None:
    """Attends with a block of queries at a time, and only to the keys that a constant mask lets that block see.

    Under a causal mask, four blocks leave 10/16 of the scores. A sliding window also hides the first keys.
    """
    if not isinstance(node, ops.Attention) or not node.is_mask or not isinstance(mask := node.bias, ops.Constant):
        return None
    tokens, length = node.shape[2], node.keys.shape[2]
    # Without a fused kernel, blocks are quicker only for one head, or if `group_by_group` then splits them further.
    blocks_pay = target.fuses_attention or _suits_groups(node) or node.shape[:2] == (1, 1)
    if mask.shape[2:] != (tokens, length) or not blocks_pay:
        return None
    is_seen = mask.value.max((0, 1)) > lowest_mask(target.input_limit)  # Each row of a mask peaks at 0.
    blocks, step = {}, _BLOCK * -(-tokens // (_BLOCK * _MOST_BLOCKS))
    for start in range(0, tokens, step):
        first, last = map(int, np.flatnonzero(is_seen[start : start + step].any(0))[[0, -1]] // target.lanes)
        blocks[start, min(start + step, tokens)] = first * target.lanes, min((last + 1) * target.lanes, length)
    if sum(len(range(*rows)) * len(range(*keys)) for rows, keys in blocks.items()) > _MOST_WORK * tokens * length:
        return None

    def attend(rows: tuple[int, int], keys: tuple[int, int]) -> Node:
        seen = (narrow(x, 2, *keys) for x in (node.keys, node.values))
        return node.on(narrow(node.queries, 2, *rows), *seen, narrow(narrow(mask, 2, *rows), 3, *keys))

    return concat([attend(*block) for block in blocks.items()], 2)


def group_by_group(node: Node, target: Target) -> Node | None:
    """Attends with one group of heads at a time, as a single head that has all their queries.

    The heads of a group share their keys and values. Neither those nor the mask are then copied for each head, and
    the scores stay in the NPU's local memory.
    """
    if target.fuses_attention or not isinstance(node, ops.Attention) or not _suits_groups(node) or not node.bias:
        return None
    (batch, key_heads, length, _), tokens, mask = node.keys.shape, node.shape[2], node.bias
    groups, heads = batch * key_heads, node.shape[1] // key_heads
    rows, image = heads * tokens, (1, heads * tokens // _WIDTH, _WIDTH, length)
    # A cache holds its values with the rows last, which is how the NPU's matmul reads them.
    operands = [node.queries, node.keys, swap_last_axes(node.values)]
    operands = [reshape(x, (1, groups, x.size // groups // x.shape[3], x.shape[3])) for x in operands]

    def attend(group: int) -> Node:
        queries, keys, values = (narrow(x, 1, group, group + 1) for x in operands)
        own, (member, key_head) = mask, divmod(group, key_heads)
        for axis, start, count in (0, member, 1), (1, key_head * heads, heads):
            own = own if own.shape[axis] == 1 else narrow(own, axis, start, start + count)
        own = concat([broadcast(own, (*own.shape[:2], tokens, length))] * (heads // own.shape[1]), 2)
        scores = ops.Add(reshape(ops.Matmul(queries, keys, (False, True)), image), reshape(own, image), node.is_mask)
        return ops.Matmul(reshape(ops.Softmax(scores, (3,)), (1, 1, rows, length)), values, (False, True))

    return reshape(concat([*map(attend, range(groups))], 1), node.shape)


def _suits_groups(node: ops.Attention) -> bool:
    (batch, key_heads, length, _), tokens = node.keys.shape, node.shape[2]
    rows = node.shape[1] // key_heads * tokens
    if not node.bias or node.bias.shape[2] == 1 or tokens < _FEWEST_TOKENS or rows % _WIDTH:
        return False
    fewest = _FEWEST_SCORES if rows > tokens else _FEWEST_SCORES_OF_A_HEAD
    return rows * length >= fewest and batch * key_heads <= _MOST_GROUPS and node.shape[:2] != (1, 1)
