from jax_npu.compiler.ir import ops
from jax_npu.compiler.passes.fit import long_norms
from small_graphs import after, assert_prints, assert_unchanged, given


def test_a_long_group_norm_becomes_a_norm_of_rows_with_its_channels_first():
    assert_prints(
        after(long_norms.along_rows, ops.LayerNorm(given(2, 128, 128, 3, 4), (1, 2, 4), 0.5)),
        """
        %0 = input : f32[2,128,128,3,4]
        %1 = transpose %0 order=(0, 3, 4, 1, 2) : f32[2,3,4,128,128]
        %2 = reshape %1 : f32[1,6,65536]
        %3 = layer_norm %2 axes=(2,) epsilon=0.5 : f32[1,6,65536]
        %4 = reshape %3 : f32[2,3,4,128,128]
        %5 = transpose %4 order=(0, 3, 4, 1, 2) : f32[2,128,128,3,4]
        """,
    )


def test_a_short_norm_and_one_of_rows_stay():
    assert_unchanged(long_norms.along_rows, ops.LayerNorm(given(2, 128, 127, 3, 4), (1, 2, 4), 0.5))
    assert_unchanged(long_norms.along_rows, ops.LayerNorm(given(1, 32, 256, 256), (2, 3), 0.5))


def test_a_long_rms_norm_becomes_a_layer_norm_of_x_beside_its_negation():
    assert_prints(
        after(long_norms.rms_as_layer_norm, ops.RmsNorm(given(2, 65536), (1,), 0.5)),
        """
        %0 = input : f32[2,65536]
        %1 = constant -1 : f32[1,1]
        %2 = multiply %0 %1 : f32[2,65536]
        %3 = concat %0 %2 axis=1 : f32[2,131072]
        %4 = layer_norm %3 axes=(1,) epsilon=0.5 : f32[2,131072]
        %5 = slice %4 ranges=(range(0, 2), range(0, 65536)) : f32[2,65536]
        """,
    )


def test_an_rms_norm_of_many_short_rows_stays():
    assert_unchanged(long_norms.rms_as_layer_norm, ops.RmsNorm(given(65536, 4096), (1,), 0.5))
