import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply
from small_graphs import after, assert_prints, assert_unchanged, given


def residual_sum(weight):
    x = given(1, 2)
    return add(x, ops.Matmul(x, constant(np.full((2, 2), weight))))


def norm(x):
    return ops.RmsNorm(x, (1,), epsilon=1.0)


def test_a_sum_with_large_weights_is_scaled_down_and_so_is_its_epsilon():
    assert_prints(
        after("scale-down-residuals", norm(residual_sum(weight=1 / 16))),
        """
        %0 = input : f32[1,2]
        %1 = constant 0.125 : f32[1,1]
        %2 = multiply %0 %1 : f32[1,2]
        %3 = constant [0.0625,0.0625,0.0625,0.0625] : f32[2,2]
        %4 = matmul %0 %3 : f32[1,2]
        %5 = constant 0.125 : f32[1,1]
        %6 = multiply %4 %5 : f32[1,2]
        %7 = add %2 %6 : f32[1,2]
        %8 = rms_norm %7 axes=(1,) epsilon=0.015625 : f32[1,2]
        """,
    )


def test_a_sum_with_small_weights_stays():
    assert_unchanged("scale-down-residuals", norm(residual_sum(weight=1 / 32)))


def test_a_sum_that_is_also_an_output_stays():
    total = residual_sum(weight=1)
    assert_unchanged("scale-down-residuals", norm(total), total)


def test_a_large_gain_is_halved_until_its_result_fits():
    # An element of the first norm is at most 2, so the product is at most 100000.
    assert_prints(
        after("scale-down-residuals", norm(multiply(norm(given(1, 4)), 50000))),
        """
        %0 = input : f32[1,4]
        %1 = rms_norm %0 axes=(1,) epsilon=1 : f32[1,4]
        %2 = constant 50000 : f32[1,1]
        %3 = multiply %1 %2 : f32[1,4]
        %4 = constant 0.5 : f32[1,1]
        %5 = multiply %3 %4 : f32[1,4]
        %6 = rms_norm %5 axes=(1,) epsilon=0.25 : f32[1,4]
        """,
    )


def test_a_gain_whose_result_fits_stays():
    assert_unchanged("scale-down-residuals", norm(multiply(norm(given(1, 4)), 30000)))
