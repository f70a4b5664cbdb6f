from jax_npu.compiler.ir import ops
from jax_npu.compiler.passes.fit import windows
from small_graphs import after, assert_prints, assert_unchanged, given, resident_weights


def convolution(x, kernel):
    return ops.Convolution(x, kernel, 1, ((0, 0), (0, 0)), (1, 1), (1, 1))


def test_a_window_as_wide_as_the_image_becomes_a_matmul():
    assert_prints(
        after(windows.as_matmul, convolution(given(3, 2, 12, 13), given(5, 2, 12, 12))),
        """
        %0 = input : f32[3,2,12,13]
        %1 = slice %0 ranges=(range(0, 3), range(0, 2), range(0, 12), range(0, 12)) : f32[3,2,12,12]
        %2 = reshape %1 : f32[3,288]
        %3 = slice %0 ranges=(range(0, 3), range(0, 2), range(0, 12), range(1, 13)) : f32[3,2,12,12]
        %4 = reshape %3 : f32[3,288]
        %5 = concat %2 %4 axis=0 : f32[6,288]
        %6 = reshape %5 : f32[1,6,288]
        %7 = input : f32[5,2,12,12]
        %8 = reshape %7 : f32[1,5,288]
        %9 = transpose %8 order=(0, 2, 1) : f32[1,288,5]
        %10 = matmul %6 %9 : f32[1,6,5]
        %11 = reshape %10 : f32[1,2,3,5]
        %12 = transpose %11 order=(2, 0, 3, 1) : f32[3,1,5,2]
        %13 = reshape %12 : f32[3,5,1,2]
        """,
    )


def test_a_narrow_window_one_of_weights_and_one_with_a_large_result_stay():
    assert_unchanged(windows.as_matmul, convolution(given(3, 2, 12, 13), given(5, 2, 11, 11)))
    assert_unchanged(windows.as_matmul, convolution(given(3, 2, 12, 13), resident_weights(5, 2, 12, 12)))
    assert_unchanged(windows.as_matmul, convolution(given(3, 2, 64, 64), given(5, 2, 12, 12)))
