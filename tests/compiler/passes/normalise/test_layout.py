import numpy as np
import pytest

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, constant, multiply, narrow
from jax_npu.compiler.passes.normalise import layout
from small_graphs import after, assert_prints, assert_unchanged, given, resident_weights


def flipped(x):
    return ops.Transpose(x, (1, 0))


def test_transposes_cancel_across_an_elementwise_op():
    assert_prints(
        after("sink-transposes", flipped(add(flipped(given(2, 3)), constant([[1, 2]])))),
        """
        %0 = input : f32[2,3]
        %1 = constant [1,2] : f32[2,1]
        %2 = add %0 %1 : f32[2,3]
        """,
    )


@pytest.mark.parametrize(
    "op, line",
    [
        (lambda x: ops.ReduceSum(x, (0,)), "reduce_sum %0 axes=(1,) : f32[2,1]"),
        (lambda x: ops.Concat((x, x), 0), "concat %0 %0 axis=1 : f32[2,6]"),
        (lambda x: ops.Upsample(x, (6, 2)), "upsample %0 : f32[2,6]"),
        (lambda x: narrow(x, 0, 1, 3), "slice %0 ranges=(range(0, 2), range(1, 3)) : f32[2,2]"),
        (lambda x: ops.Pad(x, ((1, 0), (0, 0)), 0.0), "pad %0 widths=((0, 0), (1, 0)) fill=0 : f32[2,4]"),
    ],
)
def test_an_op_between_two_transposes_gets_its_axes_in_the_first_layout(op, line):
    assert_prints(after("sink-transposes", flipped(op(flipped(given(2, 3))))), f"%0 = input : f32[2,3]\n%1 = {line}")


def test_an_input_follows_the_layout_of_a_computed_value():
    assert_prints(
        after("sink-transposes", flipped(add(given(3, 2), flipped(ops.Exp(given(2, 3)))))),
        """
        %0 = input : f32[3,2]
        %1 = transpose %0 order=(1, 0) : f32[2,3]
        %2 = input : f32[2,3]
        %3 = exp %2 : f32[2,3]
        %4 = add %1 %3 : f32[2,3]
        """,
    )


def test_an_axis_of_length_one_is_added_last():
    assert_prints(
        after("sink-transposes", ops.Exp(ops.Reshape(given(2, 3), (2, 1, 3)))),
        """
        %0 = input : f32[2,3]
        %1 = exp %0 : f32[2,3]
        %2 = reshape %1 : f32[2,1,3]
        """,
    )


@pytest.mark.parametrize(
    "op", [lambda x: ops.ReduceSum(x, (1,)), lambda x: ops.Reshape(x, (6,)), lambda x: ops.Matmul(x, given(2, 4))]
)
def test_a_transpose_stays_before_an_op_that_needs_it(op):
    assert_unchanged("sink-transposes", op(flipped(given(2, 3))))


def test_the_factors_of_an_outer_product_are_transposed_in_its_place():
    assert_prints(
        after("share-keys", flipped(multiply(given(2, 1), constant([[1, 2, 3]])))),
        """
        %0 = input : f32[2,1]
        %1 = reshape %0 : f32[1,2]
        %2 = constant [1,2,3] : f32[3,1]
        %3 = multiply %1 %2 : f32[3,2]
        """,
    )


def test_a_product_with_a_factor_of_full_size_stays():
    assert_unchanged(layout.into_outer_product, flipped(multiply(given(2, 3), constant([[1, 2, 3]]))))


def test_a_reshape_that_merges_the_axes_of_an_outer_product_stays():
    assert_unchanged(layout.into_outer_product, ops.Reshape(multiply(given(2, 1), constant([[1, 2, 3]])), (6,)))


def test_a_transposed_product_becomes_a_product_of_transposes():
    assert_prints(
        after("find-attention", flipped(ops.Matmul(given(2, 3), given(3, 4)))),
        """
        %0 = input : f32[3,4]
        %1 = transpose %0 order=(1, 0) : f32[4,3]
        %2 = input : f32[2,3]
        %3 = transpose %2 order=(1, 0) : f32[3,2]
        %4 = matmul %1 %3 : f32[4,2]
        """,
    )


def test_a_transposed_product_with_weights_stays():
    assert_unchanged(layout.transposed_product, flipped(ops.Matmul(given(2, 3), constant(np.ones((3, 4))))))


def test_a_matmul_swaps_the_axes_of_its_operand_itself():
    assert_prints(
        after("swap-matmul-operands", ops.Matmul(given(2, 3), flipped(given(4, 3)))),
        """
        %0 = input : f32[2,3]
        %1 = input : f32[4,3]
        %2 = matmul %0 %1 swapped=(False, True) : f32[2,4]
        """,
    )


def test_a_transpose_of_whole_rows_stays_before_a_matmul():
    assert_unchanged(layout.into_matmul, ops.Matmul(ops.Transpose(given(2, 5, 3), (1, 0, 2)), given(3, 4)))


def test_a_sum_along_an_axis_of_length_one_stays():
    assert_unchanged("sink-transposes", ops.ReduceSum(given(2, 1), (1,)))


def test_resident_weights_are_laid_out_by_rows_with_their_scales():
    weights = ops.Multiply(resident_weights(4, 3), builders.constant([[1, 2, 3]]))
    assert_prints(
        after(layout.weights_by_rows, ops.Matmul(given(2, 4), weights)),
        """
        %0 = input : f32[2,4]
        %1 = resident strides=(1, 3) : f32[3,4]
        %2 = constant [1,2,3] : f32[3,1]
        %3 = multiply %1 %2 : f32[3,4]
        %4 = matmul %0 %3 swapped=(False, True) : f32[2,3]
        """,
    )


def test_weights_that_an_input_scales_keep_their_layout():
    assert_unchanged(layout.weights_by_rows, ops.Matmul(given(2, 4), ops.Multiply(resident_weights(4, 3), given(1, 3))))
