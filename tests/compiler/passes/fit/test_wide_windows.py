from jax_npu.compiler.ir import ops
from small_graphs import after, assert_prints, assert_unchanged, given, resident_weights


def convolution(x, kernel):
    return ops.Convolution(x, kernel, 1, ((0, 0), (0, 0)), (1, 1), (1, 1))


def test_a_window_as_wide_as_the_image_becomes_a_matmul():
    assert_prints(
        after("fit-windows", convolution(given(3, 2, 12, 13), given(5, 2, 12, 12))),
        """
        %0 = input : f32[3,2,12,13]
        %1 = reshape %0 : f32[72,13,1]
        %2 = slice %1 ranges=(range(0, 72), range(0, 12), range(0, 1)) : f32[72,12,1]
        %3 = slice %1 ranges=(range(0, 72), range(1, 13), range(0, 1)) : f32[72,12,1]
        %4 = concat %2 %3 axis=0 : f32[144,12,1]
        %5 = reshape %4 : f32[1,6,288]
        %6 = input : f32[5,2,12,12]
        %7 = reshape %6 : f32[1,5,288]
        %8 = transpose %7 order=(0, 2, 1) : f32[1,288,5]
        %9 = matmul %5 %8 : f32[1,6,5]
        %10 = reshape %9 : f32[1,2,3,5]
        %11 = transpose %10 order=(2, 0, 3, 1) : f32[3,1,5,2]
        %12 = reshape %11 : f32[3,5,1,2]
        """,
    )


def test_a_narrow_window_one_of_weights_and_one_with_a_large_result_stay():
    assert_unchanged("fit-windows", convolution(given(3, 2, 12, 13), given(5, 2, 11, 11)))
    assert_unchanged("fit-windows", convolution(given(3, 2, 12, 13), resident_weights(5, 2, 12, 12)))
    assert_unchanged("fit-windows", convolution(given(3, 2, 64, 64), given(5, 2, 12, 12)))
