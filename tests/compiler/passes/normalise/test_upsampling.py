from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.passes.normalise import upsampling
from small_graphs import after, assert_prints, assert_unchanged, given


def test_a_take_of_repeated_positions_becomes_an_upsample():
    assert_prints(
        after("find-upsampling", ops.Take(given(3, 2), constant([0, 0, 1, 1], I32), 1)),
        """
        %0 = input : f32[3,2]
        %1 = upsample %0 : f32[3,4]
        """,
    )


def test_takes_along_two_axes_become_one_upsample():
    positions = constant([0, 0, 1, 1], I32)
    assert_prints(
        after(upsampling.from_take, ops.Take(ops.Take(given(2, 2), positions, 0), positions, 1)),
        """
        %0 = input : f32[2,2]
        %1 = upsample %0 : f32[4,4]
        """,
    )


def test_a_take_that_tiles_stays():
    assert_unchanged(upsampling.from_take, ops.Take(given(3, 2), constant([0, 1, 0, 1], I32), 1))


def test_a_broadcast_that_is_merged_into_the_axis_before_it_becomes_an_upsample():
    assert_prints(
        after("find-upsampling", ops.Reshape(ops.Broadcast(given(3, 1), (3, 2)), (6,))),
        """
        %0 = input : f32[3,1]
        %1 = reshape %0 : f32[3]
        %2 = upsample %1 : f32[6]
        """,
    )


def test_a_broadcast_that_tiles_stays():
    assert_unchanged(upsampling.from_broadcast, ops.Reshape(ops.Broadcast(given(1, 3), (2, 3)), (6,)))


def test_an_elementwise_op_moves_ahead_of_an_upsample():
    assert_prints(
        after("sink-upsampling", add(ops.Upsample(given(3), (6,)), 1)),
        """
        %0 = input : f32[3]
        %1 = constant 1 : f32[1]
        %2 = add %0 %1 : f32[3]
        %3 = upsample %2 : f32[6]
        """,
    )


def test_an_op_with_another_large_operand_stays_after_an_upsample():
    assert_unchanged(upsampling.after_elementwise, add(ops.Upsample(given(3), (6,)), given(6)))


def scaled_upsample():
    return multiply(ops.Upsample(given(2, 2), (2, 4)), constant([[3], [5]]))


def test_the_gain_of_an_upsample_moves_past_a_reshape():
    assert_prints(
        after("sink-upsampling", ops.Reshape(scaled_upsample(), (2, 2, 2))),
        """
        %0 = input : f32[2,2]
        %1 = upsample %0 : f32[2,4]
        %2 = reshape %1 : f32[2,2,2]
        %3 = constant [3,5] : f32[2,1,1]
        %4 = multiply %2 %3 : f32[2,2,2]
        """,
    )


def test_a_gain_stays_before_a_reshape_that_merges_its_axis():
    assert_unchanged(upsampling.scale_after_reshape, ops.Reshape(scaled_upsample(), (8,)))
