import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply
from small_graphs import after, assert_prints, assert_unchanged, given


def test_isnan_is_answered_in_advance_and_its_operand_is_checked():
    assert_prints(
        after("assume-finite", ops.IfFinite(given(1, 4), answer=False)),
        """
        %0 = constant 0 : bool[1,1]
        %1 = broadcast %0 : bool[1,4]
        %2 = input : f32[1,4]
        %3 = reduce_mean %2 axes=(1,) : f32[1,1]
        """,
    )


def test_an_ordinary_comparison_is_not_answered():
    assert_unchanged("assume-finite", ops.Equal(given(1, 4), given(1, 4)))


def test_a_nan_that_a_relu_would_lose_is_checked():
    assert_prints(
        after("add-nan-checks", ops.Relu(ops.Log(given(2, 4)))),
        """
        %0 = input : f32[2,4]
        %1 = log %0 : f32[2,4]
        %2 = relu %1 : f32[2,4]
        %3 = reshape %1 : f32[1,8]
        %4 = reduce_mean %3 axes=(1,) : f32[1,1]
        %5 = reduce_min %3 axes=(1,) : f32[1,1]
        """,
    )


def test_the_check_of_a_quotient_covers_the_root_before_it():
    x = given(1, 4)
    assert_prints(
        after("add-nan-checks", ops.Relu(ops.Divide(x, ops.Sqrt(x)))),
        """
        %0 = input : f32[1,4]
        %1 = sqrt %0 : f32[1,4]
        %2 = divide %0 %1 : f32[1,4]
        %3 = relu %2 : f32[1,4]
        %4 = reduce_mean %2 axes=(1,) : f32[1,1]
        %5 = abs %2 : f32[1,4]
        %6 = reduce_max %5 axes=(1,) : f32[1,1]
        """,
    )


def test_a_nan_that_reaches_an_output_needs_no_check():
    assert_unchanged("add-nan-checks", add(ops.Log(given(2, 4)), 1))


@pytest.mark.parametrize(
    "safe",
    [lambda x: ops.Sqrt(multiply(x, x)), lambda x: ops.Log(add(ops.Abs(x), 1))],
    ids=["the root of a square", "the logarithm of a positive value"],
)
def test_an_op_that_cannot_make_a_nan_needs_no_check(safe):
    assert_unchanged("add-nan-checks", ops.Relu(safe(given(2, 4))))


@pytest.mark.parametrize(
    ("divisor", "is_safe"),
    [
        (lambda x: ops.Sqrt(add(ops.ReduceMean(multiply(x, x), (1,)), 1e-5)), True),
        (lambda x: multiply(elementwise(ops.Maximum, x, 0.5), 2), True),
        (lambda x: multiply(elementwise(ops.Maximum, x, 0.5), ops.Abs(x)), False),
        (lambda x: add(x, 1), False),
    ],
    ids=["a deviation", "a scaled floor", "a product that may be 0", "a sum of unknown sign"],
)
def test_a_quotient_is_checked_unless_its_divisor_is_positive(divisor, is_safe):
    x = given(2, 4)
    assert (len(after("add-nan-checks", ops.Relu(ops.Divide(x, divisor(x))))) == 1) == is_safe
