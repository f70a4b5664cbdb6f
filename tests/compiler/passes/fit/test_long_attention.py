import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.passes.fit import long_attention
from small_graphs import after, assert_unchanged, given


def attend(tokens, keys, mask=None):
    return ops.Attention(given(1, 2, tokens, 8), given(1, 2, keys, 8), given(1, 2, keys, 8), mask)


def test_each_head_gets_blocks_of_queries_and_all_share_the_blocks_of_a_mask():
    mask = ops.Constant(np.zeros((1, 1, 2000, 9216), np.float32))
    blocks = [
        x for x in nodes_of(after(long_attention.in_blocks, attend(2000, 9216, mask))) if isinstance(x, ops.Attention)
    ]
    assert [x.shape for x in blocks] == 2 * [*7 * [(1, 1, 256, 8)], (1, 1, 208, 8)]
    assert {x.keys.shape for x in blocks} == {(1, 1, 9216, 8)}
    assert [x.bias for x in blocks[:8]] == [x.bias for x in blocks[8:]]


def test_fewer_scores_and_a_decode_step_stay():
    assert_unchanged(long_attention.in_blocks, attend(4096, 4096))
    assert_unchanged(long_attention.in_blocks, attend(1, 2**25))
