import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, multiply
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.passes.fold import weights
from small_graphs import after, assert_prints, assert_unchanged, given, resident_weights

MATRIX = np.float32([[1, 2], [3, 4]])


def dense(integers=None):
    return ops.Matmul(given(3, 2), ops.Constant(MATRIX, integers))


def convolved(x, kernel, groups=1, pads=(0, 0)):
    return ops.Convolution(x, kernel, groups, (pads,), strides=(1,), dilations=(1,))


def test_a_scale_folds_into_the_columns_of_a_matrix():
    assert_prints(
        after("fold-into-weights", multiply(dense(), constant([[10, 100]]))),
        """
        %0 = input : f32[3,2]
        %1 = constant [10,200,30,400] : f32[2,2]
        %2 = matmul %0 %1 : f32[3,2]
        """,
    )


def test_a_scale_folds_into_the_output_channels_of_a_kernel():
    layer = convolved(given(1, 2, 5), constant(MATRIX.reshape(2, 2, 1)))
    assert_prints(
        after("fold-residual-scales", multiply(layer, constant([[[10], [100]]]))),
        """
        %0 = input : f32[1,2,5]
        %1 = constant [10,20,300,400] : f32[2,2,1]
        %2 = convolution %0 %1 groups=1 pads=((0, 0),) strides=(1,) dilations=(1,) : f32[1,2,5]
        """,
    )


def test_integer_weights_take_the_scale_into_their_own():
    integers = Integers(MATRIX.astype(np.int8), np.zeros_like(MATRIX), np.ones_like(MATRIX), "int8")
    (layer,) = after(weights.scale_after, multiply(dense(integers), constant([[10, 100]])))
    assert layer.y.integers.values.tolist() == [[1, 2], [3, 4]]
    assert layer.y.integers.scale.tolist() == [[10, 100], [10, 100]]


@pytest.mark.parametrize("scale", [1e-4, 2e4])
def test_a_scale_stays_if_the_weights_would_leave_half_precision(scale):
    assert_unchanged(weights.scale_after, multiply(dense(), scale))


def test_a_scale_of_the_rows_stays():
    assert_unchanged(weights.scale_after, multiply(dense(), constant([[1], [2], [3]])))


def test_a_layer_with_another_user_keeps_its_weights():
    layer = dense()
    assert_unchanged(weights.scale_after, multiply(layer, 2), layer)


def test_a_scale_moves_onto_the_variable_kernel_of_a_grouped_convolution():
    layer = convolved(given(1, 2, 5), given(2, 1, 3), groups=2)
    assert_prints(
        after(weights.scale_after_grouped, multiply(layer, constant([[[10], [100]]]))),
        """
        %0 = input : f32[1,2,5]
        %1 = input : f32[2,1,3]
        %2 = constant [10,100] : f32[2,1,1]
        %3 = multiply %1 %2 : f32[2,1,3]
        %4 = convolution %0 %3 groups=2 pads=((0, 0),) strides=(1,) dilations=(1,) : f32[1,2,3]
        """,
    )


def test_a_scale_stays_after_a_convolution_without_groups():
    assert_unchanged(weights.scale_after_grouped, multiply(convolved(given(1, 2, 5), given(2, 2, 3)), 2))


def test_padding_moves_past_a_transpose():
    assert_prints(
        after(weights.padding_after_transpose, ops.Transpose(ops.Pad(given(2, 3), ((1, 1), (0, 0)), 7.0), (1, 0))),
        """
        %0 = input : f32[2,3]
        %1 = transpose %0 order=(1, 0) : f32[3,2]
        %2 = pad %1 widths=((0, 0), (1, 1)) fill=7 : f32[3,4]
        """,
    )


def test_padding_with_another_user_stays_before_a_transpose():
    padded = ops.Pad(given(2, 3), ((1, 1), (0, 0)), 0.0)
    assert_unchanged(weights.padding_after_transpose, ops.Transpose(padded, (1, 0)), padded)


def test_padding_with_zeros_joins_that_of_a_convolution():
    padded = ops.Pad(given(1, 2, 5), ((0, 0), (0, 0), (1, 2)), 0.0)
    assert_prints(
        after(weights.padding_before, convolved(padded, given(4, 2, 3), pads=(1, 0))),
        """
        %0 = input : f32[1,2,5]
        %1 = input : f32[4,2,3]
        %2 = convolution %0 %1 groups=1 pads=((2, 2),) strides=(1,) dilations=(1,) : f32[1,4,7]
        """,
    )


@pytest.mark.parametrize(
    "channels, pixels, fill",
    [((0, 0), (1, 1), 7.0), ((1, 0), (1, 1), 0.0), ((0, 0), (3, 0), 0.0)],
    ids=["not zeros", "of channels", "as wide as the window"],
)
def test_other_padding_stays_before_a_convolution(channels, pixels, fill):
    padded = ops.Pad(given(1, 2, 5), ((0, 0), channels, pixels), fill)
    assert_unchanged(weights.padding_before, convolved(padded, given(4, padded.shape[1], 3)))


def test_a_number_folds_into_a_device_copy():
    assert_prints(
        after(weights.number_after, multiply(ops.Matmul(given(2, 4), resident_weights(4, 3)), 0.125)),
        """
        %0 = input : f32[2,4]
        %1 = resident strides=(3, 1) scale=0.125 : f32[4,3]
        %2 = matmul %0 %1 : f32[2,3]
        """,
    )


def test_a_number_that_would_make_the_copy_underflow_stays():
    assert_unchanged(weights.number_after, multiply(ops.Matmul(given(2, 4), resident_weights(4, 3)), 1e-4))
