from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add
from jax_npu.compiler.passes.recognise import heads
from small_graphs import after, assert_prints, assert_unchanged, given


def repeated_keys():
    """Those of 2 groups, repeated for 6 heads, with 4 features and 5 tokens."""
    return ops.Transpose(ops.Upsample(given(2, 5, 4), (6, 5, 4)), (0, 2, 1))


def test_in_decoding_the_heads_of_a_group_become_rows():
    assert_prints(
        after("share-keys", ops.Matmul(given(6, 1, 4), repeated_keys())),
        """
        %0 = input : f32[6,1,4]
        %1 = reshape %0 : f32[2,3,4]
        %2 = input : f32[2,5,4]
        %3 = transpose %2 order=(0, 2, 1) : f32[2,4,5]
        %4 = matmul %1 %3 : f32[2,3,5]
        %5 = reshape %4 : f32[6,1,5]
        """,
    )


def test_with_many_queries_the_keys_are_not_repeated_either():
    (y,) = after(heads.shared_keys, ops.Matmul(given(6, 4, 4), repeated_keys()))
    assert [x.shape for x in y.x.inputs] == [(2, 12, 4), (2, 4, 5)]


def test_transposed_scores_become_a_matmul_with_its_operands_exchanged():
    assert_prints(
        after("untranspose-scores", ops.Transpose(ops.Matmul(given(2, 5, 4), given(2, 4, 3)), (0, 2, 1))),
        """
        %0 = input : f32[2,4,3]
        %1 = transpose %0 order=(0, 2, 1) : f32[2,3,4]
        %2 = input : f32[2,5,4]
        %3 = transpose %2 order=(0, 2, 1) : f32[2,4,5]
        %4 = matmul %1 %3 : f32[2,3,5]
        """,
    )


def reordered_rows(features):
    split = ops.Reshape(ops.Matmul(given(1, 6, features), given(1, features, 5)), (2, 3, 5))
    return ops.Transpose(split, (1, 0, 2))


def test_the_queries_are_reordered_in_place_of_the_scores():
    assert_prints(
        after(heads.transposed_scores, reordered_rows(features=4)),
        """
        %0 = input : f32[1,6,4]
        %1 = reshape %0 : f32[1,2,3,4]
        %2 = transpose %1 order=(0, 2, 1, 3) : f32[1,3,2,4]
        %3 = reshape %2 : f32[1,6,4]
        %4 = input : f32[1,4,5]
        %5 = matmul %3 %4 : f32[1,6,5]
        %6 = reshape %5 : f32[3,2,5]
        """,
    )


def test_the_scores_are_reordered_if_the_queries_are_larger():
    assert_unchanged(heads.transposed_scores, reordered_rows(features=8))


def test_a_transpose_of_the_batch_stays():
    assert_unchanged(heads.transposed_scores, ops.Transpose(ops.Matmul(given(2, 5, 4), given(2, 4, 3)), (1, 0, 2)))


def test_a_softmax_is_done_in_the_shape_of_its_matmul():
    by_head = ops.Reshape(ops.Matmul(given(2, 3, 4), given(2, 4, 5)), (6, 1, 5))
    assert_prints(
        after("arrange-heads", ops.Softmax(add(by_head, given(1, 1, 5)), (2,))),
        """
        %0 = input : f32[2,3,4]
        %1 = input : f32[2,4,5]
        %2 = matmul %0 %1 : f32[2,3,5]
        %3 = input : f32[1,1,5]
        %4 = add %2 %3 : f32[2,3,5]
        %5 = softmax %4 axes=(2,) : f32[2,3,5]
        %6 = reshape %5 : f32[6,1,5]
        """,
    )


def test_heads_among_the_rows_become_a_batch_that_shares_its_keys_and_mask():
    keys = ops.Transpose(given(1, 5, 4), (0, 2, 1))
    by_head = ops.Reshape(ops.Matmul(given(1, 6, 4), keys), (1, 2, 3, 5))
    assert_prints(
        after("arrange-heads", ops.Softmax(add(by_head, given(1, 1, 3, 5)), (3,))),
        """
        %0 = input : f32[1,6,4]
        %1 = reshape %0 : f32[1,2,3,4]
        %2 = input : f32[1,5,4]
        %3 = reshape %2 : f32[1,1,5,4]
        %4 = transpose %3 order=(0, 1, 3, 2) : f32[1,1,4,5]
        %5 = matmul %1 %4 : f32[1,2,3,5]
        %6 = input : f32[1,1,3,5]
        %7 = add %5 %6 : f32[1,2,3,5]
        %8 = softmax %7 axes=(3,) : f32[1,2,3,5]
        """,
    )


def test_a_softmax_stays_if_its_mask_would_be_repeated_for_every_head():
    by_head = ops.Reshape(ops.Matmul(given(6, 7, 4), given(6, 4, 5)), (2, 3, 7, 5))
    assert_unchanged(heads.softmax_by_head, ops.Softmax(add(by_head, given(2, 1, 7, 5)), (3,)))


def test_a_softmax_over_part_of_a_row_stays():
    halves = ops.Reshape(ops.Matmul(given(2, 3, 4), given(2, 4, 10)), (2, 3, 2, 5))
    assert_unchanged(heads.softmax_by_head, ops.Softmax(halves, (3,)))


def weighted(order):
    moved = ops.Transpose(ops.Softmax(given(2, 3, 4, 5), (3,)), order)
    return ops.Matmul(ops.Reshape(moved, (2, 12, 5)), given(2, 5, 6))


def test_rows_are_reordered_after_the_values_are_weighted():
    assert_prints(
        after("arrange-heads", weighted((0, 2, 1, 3))),
        """
        %0 = input : f32[2,3,4,5]
        %1 = softmax %0 axes=(3,) : f32[2,3,4,5]
        %2 = input : f32[2,5,6]
        %3 = reshape %2 : f32[2,1,5,6]
        %4 = matmul %1 %3 : f32[2,3,4,6]
        %5 = transpose %4 order=(0, 2, 1, 3) : f32[2,4,3,6]
        %6 = reshape %5 : f32[2,12,6]
        """,
    )


def test_rows_that_change_their_group_are_reordered_first():
    assert_unchanged(heads.rows_after_values, weighted((1, 0, 2, 3)))
