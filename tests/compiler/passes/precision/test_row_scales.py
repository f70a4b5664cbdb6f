from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.passes.precision.row_scales import scale_in_two_steps
from small_graphs import after, assert_prints, assert_unchanged, given


def rounded(x, measured, levels=127):
    return ops.Round(multiply(x, divide(levels, add(ops.ReduceMax(ops.Abs(measured), (1,)), 2.0**-23))))


def test_a_row_is_scaled_twice_by_the_root_of_its_scale():
    x = given(2, 8)
    assert_prints(
        after(scale_in_two_steps, rounded(x, x, 121)),
        """
        %0 = input : f32[2,8]
        %1 = constant 11 : f32[1,1]
        %2 = abs %0 : f32[2,8]
        %3 = reduce_max %2 axes=(1,) : f32[2,1]
        %4 = constant 1.19209e-07 : f32[1,1]
        %5 = add %3 %4 : f32[2,1]
        %6 = maximum %5 %4 may_round=True : f32[2,1]
        %7 = sqrt %6 : f32[2,1]
        %8 = divide %1 %7 : f32[2,1]
        %9 = multiply %0 %8 : f32[2,8]
        %10 = multiply %9 %8 : f32[2,8]
        %11 = round %10 : f32[2,8]
        """,
    )


def test_the_scale_of_another_value_or_for_more_levels_is_left_alone():
    x = given(2, 8)
    assert_unchanged(scale_in_two_steps, rounded(x, ops.Tanh(x)))
    assert_unchanged(scale_in_two_steps, rounded(x, x, 32767))


def test_a_scale_with_no_epsilon_gets_one_only_if_nan_would_become_zero():
    x = given(2, 8)
    levels = ops.Round(multiply(x, divide(127, ops.ReduceMax(ops.Abs(x), (1,)))))
    converted = after(scale_in_two_steps, ops.Clamp(elementwise(ops.Maximum, levels, -127), -128, 127, converts=True))
    assert any(isinstance(node, ops.Sqrt) for node in nodes_of(converted))
    assert_unchanged(scale_in_two_steps, levels)
    assert_unchanged(scale_in_two_steps, ops.Clamp(levels, -128, 127))
    assert_unchanged(scale_in_two_steps, ops.Clamp(elementwise(ops.Maximum, levels, 1), -128, 127, converts=True))
