import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, multiply
from jax_npu.compiler.passes.recognise import attention
from small_graphs import after, assert_prints, assert_unchanged, given


def scores():
    """Those of 2 heads, 3 queries and 5 keys, with 4 features."""
    return ops.Matmul(given(2, 3, 4), ops.Transpose(given(2, 5, 4), (0, 2, 1)))


def test_a_scale_of_the_scores_moves_onto_the_queries():
    assert_prints(
        after("scale-queries", multiply(ops.Matmul(given(3, 4), given(4, 5)), 0.5)),
        """
        %0 = input : f32[3,4]
        %1 = constant 0.5 : f32[1,1]
        %2 = multiply %0 %1 : f32[3,4]
        %3 = input : f32[4,5]
        %4 = matmul %2 %3 : f32[3,5]
        """,
    )


def test_a_scale_for_each_key_stays():
    assert_unchanged(attention.scale_queries, multiply(scores(), given(1, 1, 5)))


def test_a_variable_scale_stays_if_the_queries_are_larger_than_the_scores():
    assert_unchanged(attention.scale_queries, multiply(ops.Matmul(given(3, 4), given(4, 2)), given(3, 1)))


def test_a_softmax_between_two_matmuls_becomes_attention():
    assert_prints(
        after("find-attention", ops.Matmul(ops.Softmax(scores(), (2,)), given(2, 5, 6))),
        """
        %0 = input : f32[2,3,4]
        %1 = reshape %0 : f32[1,2,3,4]
        %2 = input : f32[2,5,4]
        %3 = reshape %2 : f32[1,2,5,4]
        %4 = input : f32[2,5,6]
        %5 = reshape %4 : f32[1,2,5,6]
        %6 = attention %1 %3 %5 : f32[1,2,3,6]
        %7 = reshape %6 : f32[2,3,6]
        """,
    )


def test_attention_takes_a_mask_and_keys_that_its_heads_share():
    product = ops.Matmul(given(1, 2, 3, 4), ops.Transpose(given(1, 1, 5, 4), (0, 1, 3, 2)))
    masked = ops.Add(product, given(1, 1, 3, 5), is_mask=True)
    assert_prints(
        after("find-attention", ops.Matmul(ops.Softmax(masked, (3,)), given(1, 1, 5, 6))),
        """
        %0 = input : f32[1,2,3,4]
        %1 = input : f32[1,1,5,4]
        %2 = input : f32[1,1,5,6]
        %3 = input : f32[1,1,3,5]
        %4 = attention %0 %1 %2 %3 is_mask=True : f32[1,2,3,6]
        """,
    )


def test_a_softmax_over_the_queries_is_not_attention():
    assert_unchanged(attention.recognise, ops.Matmul(ops.Softmax(scores(), (1,)), given(2, 5, 6)))


def test_heads_that_share_only_their_values_are_not_attention():
    assert_unchanged(attention.recognise, ops.Matmul(ops.Softmax(scores(), (2,)), given(1, 5, 6)))


@pytest.mark.parametrize("step", range(3), ids=["scores", "biased scores", "softmax"])
def test_attention_stays_apart_if_a_step_has_another_user(step):
    steps = [product := scores(), biased := add(product, given(1, 3, 5)), ops.Softmax(biased, (2,))]
    assert_unchanged(attention.recognise, ops.Matmul(steps[-1], given(2, 5, 6)), steps[step])
