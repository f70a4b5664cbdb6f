import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply
from jax_npu.compiler.passes.fold import affine
from small_graphs import after, assert_prints, assert_unchanged, given


def test_two_shifts_become_one():
    assert_prints(
        after("gather-scales", add(add(given(2), constant([1, 2])), 3)),
        """
        %0 = input : f32[2]
        %1 = constant [4,5] : f32[2]
        %2 = add %0 %1 : f32[2]
        """,
    )


def test_two_scales_become_one():
    assert_prints(
        after("gather-residual-scales", multiply(multiply(given(2), 2), 3)),
        """
        %0 = input : f32[2]
        %1 = constant 6 : f32[1]
        %2 = multiply %0 %1 : f32[2]
        """,
    )


def test_scales_that_cancel_but_for_rounding_vanish():
    assert_prints(after("gather-scales", multiply(multiply(given(2), 41), 1 / 41)), "%0 = input : f32[2]")


@pytest.mark.parametrize("scale", [1e-3, 1e3, 1e30])
def test_scales_stay_apart_if_half_precision_cannot_hold_their_product(scale):
    assert_unchanged(affine.merge, multiply(multiply(given(2), scale), scale))


def test_shifts_stay_apart_if_their_sum_would_be_a_larger_array():
    assert_unchanged(affine.merge, add(add(given(2, 2), constant([[1, 2]])), constant([[1], [2]])))


def test_a_shift_with_another_user_stays():
    shifted = add(given(2), 1)
    assert_unchanged(affine.merge, add(shifted, 2), shifted)


def test_a_scale_moves_ahead_of_the_bias_of_a_layer():
    layer = ops.Matmul(given(3, 2), constant([[1, 2], [3, 4]]))
    assert_prints(
        after(affine.merge, multiply(add(layer, 5), 2)),
        """
        %0 = input : f32[3,2]
        %1 = constant [1,2,3,4] : f32[2,2]
        %2 = matmul %0 %1 : f32[3,2]
        %3 = constant 2 : f32[1,1]
        %4 = multiply %2 %3 : f32[3,2]
        %5 = constant 10 : f32[1,1]
        %6 = add %4 %5 : f32[3,2]
        """,
    )


def test_a_scale_stays_after_a_shift_if_there_are_no_weights_to_take_it():
    assert_unchanged(affine.merge, multiply(add(ops.Matmul(given(3, 2), given(2, 2)), 5), 2))


def test_a_bias_moves_ahead_of_a_split_into_heads():
    split = ops.Reshape(ops.Exp(given(3, 4)), (3, 2, 2))
    assert_prints(
        after(affine.before_reshape, add(split, constant([[[1, 2], [3, 4]]]))),
        """
        %0 = input : f32[3,4]
        %1 = exp %0 : f32[3,4]
        %2 = constant [1,2,3,4] : f32[1,4]
        %3 = add %1 %2 : f32[3,4]
        %4 = reshape %3 : f32[3,2,2]
        """,
    )


def test_a_bias_that_the_heads_share_stays():
    split = ops.Reshape(ops.Exp(given(3, 4)), (3, 2, 2))
    assert_unchanged(affine.before_reshape, add(split, constant([[[1, 2]]])))


def test_a_scale_moves_ahead_of_a_transpose():
    assert_prints(
        after(affine.before_transpose, multiply(ops.Transpose(ops.Exp(given(2, 3)), (1, 0)), 2)),
        """
        %0 = input : f32[2,3]
        %1 = exp %0 : f32[2,3]
        %2 = constant 2 : f32[1,1]
        %3 = multiply %1 %2 : f32[2,3]
        %4 = transpose %3 order=(1, 0) : f32[3,2]
        """,
    )


def test_a_scale_of_several_numbers_stays_after_a_transpose():
    assert_unchanged(affine.before_transpose, multiply(ops.Transpose(ops.Exp(given(2, 3)), (1, 0)), constant([[1, 2]])))


def test_a_scale_does_not_move_towards_an_input():
    x = given(2, 3)
    assert_unchanged("gather-scales", multiply(ops.Transpose(x, (1, 0)), 2), multiply(ops.Reshape(x, (6,)), 2))


def test_a_power_of_two_joins_the_run_time_scale_of_a_layer():
    layer, scale = ops.Matmul(given(4, 8), given(8, 2)), given(1, 2)
    (result,) = after(affine.into_run_time_scale, multiply(multiply(layer, scale), 512))
    assert isinstance(result.x, ops.Matmul) and result.y.y.scalar == 512
    assert_unchanged(affine.into_run_time_scale, multiply(multiply(layer, scale), 500))
    assert_unchanged(affine.into_run_time_scale, multiply(multiply(given(4, 2), scale), 512))
