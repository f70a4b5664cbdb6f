from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.passes.tune.prompts import group_by_group
from jax_npu.compiler.tuning import properties_of
from jax_npu.target import Target
from small_graphs import after, assert_unchanged, given, leaves_of, values_of
from support import check, normal


def assert_same_values(graph, rewritten):
    expected, actual = (values_of(after("fit-shapes", x), leaves_of([graph])) for x in (graph, rewritten))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def grouped(mask=None, groups=2, tokens=64, length=256, key_heads=1):
    mask = mask or (1, 1, tokens, length)
    keys, values = given(groups, key_heads, length, 4), given(groups, key_heads, length, 8)
    return ops.Attention(given(groups, 3, tokens, 4), keys, values, given(*mask), True)


@pytest.mark.parametrize("key_heads", [1, 3])
@pytest.mark.parametrize("mask", [(1, 1), (2, 1), (1, 3), (2, 3)])
def test_each_group_of_heads_gets_one_softmax(mask, key_heads):
    (node,) = after("attend-group-by-group", graph := grouped((*mask, 256, 256), tokens=256, key_heads=key_heads))
    assert sum(isinstance(x, ops.Softmax) for x in nodes_of([node])) == 2 * key_heads
    assert_same_values(graph, node)


@pytest.mark.parametrize(
    "change",
    [{"tokens": 1}, {"tokens": 65}, {"length": 64}, {"groups": 33}, {"key_heads": 3}, {"mask": (2, 1, 1, 256)}],
)
def test_other_attention_stays_whole(change):
    assert_unchanged("attend-group-by-group", grouped(**change))


def test_a_platform_with_a_kernel_for_attention_keeps_it_whole():
    assert_unchanged(partial(group_by_group, target=Target("5010")), grouped())


def test_the_groups_get_the_tiles_of_the_whole():
    graph = grouped(groups=3)
    for outputs in ([graph], after("attend-group-by-group", graph)):
        assert properties_of(SimpleNamespace(nodes=nodes_of(outputs), target=Target()), (), ()) == {"NPU_TILES": "6"}


def masked(is_seen, fill=-1e30):
    mask = constant(np.where(is_seen, 0, fill)[None, None])
    return ops.Attention(given(1, 2, len(is_seen), 4), *(given(1, 2, is_seen.shape[1], 4) for _ in "kv"), mask, True)


CAUSAL = np.tri(600, dtype=bool)
MASKS = {
    "causal": (CAUSAL, [(256, 256), (256, 512), (88, 600)]),
    "a sliding window": (CAUSAL & ~np.tri(600, k=-100, dtype=bool), [(256, 256), (256, 368), (88, 200)]),
    "the start of a cache": (np.tri(300, 1024, dtype=bool), [(256, 256), (44, 304)]),
}


@pytest.mark.parametrize(("is_seen", "blocks"), MASKS.values(), ids=MASKS)
def test_each_block_of_queries_reads_only_the_keys_that_it_sees(is_seen, blocks):
    (node,) = after("skip-hidden-keys", graph := masked(is_seen))
    assert [(x.queries.shape[2], x.keys.shape[2]) for x in node.parts] == blocks
    assert_same_values(graph, node)


def test_keys_stay_if_a_high_score_could_show_them_or_each_block_sees_some():
    assert_unchanged("skip-hidden-keys", masked(CAUSAL, fill=-100))
    assert_unchanged("skip-hidden-keys", masked(CAUSAL | (np.arange(600) == 599)))


@pytest.mark.parametrize("key_heads", [2, 1])
def test_a_long_causal_attention_runs_in_blocks(key_heads):
    q, (k, v) = normal(1, 512, 2, 8), normal(2, 1, 512, key_heads, 8, seed=1)
    assert check(partial(jax.nn.dot_product_attention, is_causal=True), q, k, v)["softmax"] == 2 * key_heads
