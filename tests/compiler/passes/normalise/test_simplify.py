import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, divide, multiply, narrow, subtract
from jax_npu.compiler.passes.normalise import simplify
from small_graphs import after, assert_prints, assert_unchanged, given


def test_two_reshapes_become_one():
    assert_prints(
        after(simplify.merge_movement, ops.Reshape(ops.Reshape(given(2, 6), (12,)), (3, 4))),
        """
        %0 = input : f32[2,6]
        %1 = reshape %0 : f32[3,4]
        """,
    )


def test_two_slices_become_one():
    assert_prints(
        after(simplify.merge_movement, ops.Slice(narrow(given(8), 0, 2, 8), (range(1, 3),))),
        """
        %0 = input : f32[8]
        %1 = slice %0 ranges=(range(3, 5),) : f32[2]
        """,
    )


def test_two_broadcasts_become_one():
    assert_prints(
        after(simplify.merge_movement, ops.Broadcast(ops.Broadcast(given(1, 1), (2, 1)), (2, 3))),
        """
        %0 = input : f32[1,1]
        %1 = broadcast %0 : f32[2,3]
        """,
    )


def test_a_transpose_and_its_inverse_vanish():
    y = ops.Transpose(ops.Transpose(given(2, 3), (1, 0)), (1, 0))
    assert_prints(after(simplify.merge_movement, y), "%0 = input : f32[2,3]")


def test_a_reshape_of_a_transpose_stays():
    assert_unchanged(simplify.merge_movement, ops.Reshape(ops.Transpose(given(2, 3), (1, 0)), (6,)))


def test_transposes_merge_across_a_reshape_that_splits_an_axis():
    split = ops.Reshape(ops.Transpose(given(5, 6), (1, 0)), (2, 3, 5))
    assert_prints(
        after(simplify.merge_transposes, ops.Transpose(split, (0, 2, 1))),
        """
        %0 = input : f32[5,6]
        %1 = reshape %0 : f32[5,2,3]
        %2 = transpose %1 order=(1, 0, 2) : f32[2,5,3]
        """,
    )


def test_transposes_stay_apart_if_the_reshape_mixes_axes():
    mixed = ops.Reshape(ops.Transpose(given(2, 3), (1, 0)), (2, 3))
    assert_unchanged(simplify.merge_transposes, ops.Transpose(mixed, (1, 0)))


def test_a_slice_within_one_part_of_a_concat_reads_that_part():
    assert_prints(
        after(simplify.slice_of_concat, narrow(ops.Concat((given(3), given(4)), 0), 0, 4, 6)),
        """
        %0 = input : f32[4]
        %1 = slice %0 ranges=(range(1, 3),) : f32[2]
        """,
    )


def test_a_slice_across_two_parts_stays():
    assert_unchanged(simplify.slice_of_concat, narrow(ops.Concat((given(3), given(4)), 0), 0, 2, 4))


def test_a_broadcast_moves_past_an_elementwise_op():
    assert_prints(
        after(simplify.implicit_broadcast, ops.Exp(ops.Broadcast(given(1, 3), (2, 3)))),
        """
        %0 = input : f32[1,3]
        %1 = exp %0 : f32[1,3]
        %2 = broadcast %1 : f32[2,3]
        """,
    )


def test_a_broadcast_before_a_reduction_stays():
    assert_unchanged(simplify.implicit_broadcast, ops.ReduceSum(ops.Broadcast(given(1, 3), (2, 3)), (0,)))


def test_arithmetic_with_a_constant_becomes_an_add_or_a_multiply_by_it():
    assert_prints(
        after(simplify.constant_on_the_right, multiply(3, divide(subtract(given(2), 1), 4))),
        """
        %0 = input : f32[2]
        %1 = constant -1 : f32[1]
        %2 = add %0 %1 : f32[2]
        %3 = constant 0.25 : f32[1]
        %4 = multiply %2 %3 : f32[2]
        %5 = constant 3 : f32[1]
        %6 = multiply %4 %5 : f32[2]
        """,
    )


def test_a_constant_stays_on_the_left_of_a_subtraction():
    assert_unchanged(simplify.constant_on_the_right, subtract(1, given(2)))


@pytest.mark.parametrize(
    "op, neutral", [(ops.Add, 0), (ops.Multiply, 1), (ops.Maximum, -np.inf), (ops.Minimum, np.inf)]
)
def test_an_op_with_its_neutral_element_vanishes(op, neutral):
    assert_prints(after(simplify.identity, op(given(2), constant([neutral]))), "%0 = input : f32[2]")


def test_a_constant_that_is_only_partly_neutral_stays():
    assert_unchanged(simplify.identity, add(given(2), constant([0, 1])))


def test_a_select_on_a_constant_becomes_that_branch():
    assert_prints(
        after(simplify.identity, ops.Select(constant([False], np.dtype(bool)), given(2), given(1))),
        """
        %0 = input : f32[1]
        %1 = broadcast %0 : f32[2]
        """,
    )


def rounding_error(x):
    low, high = constant([0]), constant([6])
    return subtract(ops.FakeQuantize(x, low, high, low, high, 256), x)


def test_a_straight_through_estimator_becomes_its_rounding():
    x = given(2)
    assert_prints(
        after(simplify.identity, add(x, rounding_error(x))),
        """
        %0 = input : f32[2]
        %1 = constant 0 : f32[1]
        %2 = constant 6 : f32[1]
        %3 = fake_quantize %0 %1 %2 %1 %2 levels=256 : f32[2]
        """,
    )


def test_adding_the_rounding_error_of_another_value_stays():
    assert_unchanged(simplify.identity, add(given(2), rounding_error(given(2))))


def test_a_scaled_sum_becomes_a_mean():
    assert_prints(
        after(simplify.sum_to_mean, multiply(ops.ReduceSum(given(2, 8), (1,)), 1 / 8)),
        """
        %0 = input : f32[2,8]
        %1 = reduce_mean %0 axes=(1,) : f32[2,1]
        """,
    )


def test_a_mean_keeps_the_rest_of_the_scale():
    assert_prints(
        after(simplify.sum_to_mean, multiply(ops.ReduceSum(given(2, 8), (1,)), 1 / 4)),
        """
        %0 = input : f32[2,8]
        %1 = reduce_mean %0 axes=(1,) : f32[2,1]
        %2 = constant 2 : f32[1,1]
        %3 = multiply %1 %2 : f32[2,1]
        """,
    )


def test_a_sum_that_is_scaled_by_an_input_stays():
    assert_unchanged(simplify.sum_to_mean, multiply(ops.ReduceSum(given(2, 8), (1,)), given(1, 1)))
