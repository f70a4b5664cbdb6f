import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.ir.types import I32
from small_graphs import after, assert_unchanged, given

POSITION = given(1, 1, dtype=I32)


def cache(position=POSITION):
    return ops.SetRow(given(20, 4), position, given(1, 4), 0)


def attention(values, is_mask=True, step=lambda scores: scores):
    scores = step(ops.Matmul(given(2, 4), ops.Transpose(cache(), (1, 0))))
    return ops.Matmul(ops.Softmax(ops.Add(scores, given(1, 20), is_mask), (1,)), values)


def test_the_new_row_and_padding_follow_the_old_rows():
    outputs = after("append-new-rows", attention(cache(), step=ops.Tanh))
    assert [line.split(" : ")[1] for line in printed(outputs) if "concat" in line] == [
        "f32[32,4]",
        "f32[1,32]",
        "f32[4,32]",
    ]
    assert not any(isinstance(node, ops.SetRow) for node in nodes_of(outputs))


@pytest.mark.parametrize(
    "graph",
    [
        attention(cache(given(1, 1, dtype=I32))),
        attention(given(20, 4)),
        attention(cache(), is_mask=False),
        attention(cache(), step=lambda scores: ops.Multiply(scores, given(1, 20))),
    ],
    ids=["values at another position", "values with no new row", "no mask", "a scale for each key"],
)
def test_a_near_miss(graph):
    assert_unchanged("append-new-rows", graph)


def test_weights_that_are_also_a_result_keep_their_order():
    graph = attention(cache())
    assert_unchanged("append-new-rows", graph, graph.x)
