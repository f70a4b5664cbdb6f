import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, multiply, subtract
from jax_npu.compiler.passes.recognise import softmax
from small_graphs import after, assert_prints, assert_unchanged, given

LOG_SOFTMAX = """
    %0 = input : f32[2,8]
    %1 = log_softmax %0 axes=(1,) : f32[2,8]
    """


def shifted(x, axes=(1,)):
    return subtract(x, ops.ReduceMax(x, axes))


def total(x, axes=(1,)):
    return ops.ReduceSum(ops.Exp(x), axes)


def test_shifted_exponentials_over_their_sum_become_a_softmax_and_other_factors_stay():
    x = shifted(given(2, 8))
    assert_prints(
        after("find-softmax-and-norms", divide(multiply(ops.Exp(x), 3), total(x))),
        """
        %0 = input : f32[2,8]
        %1 = softmax %0 axes=(1,) : f32[2,8]
        %2 = constant 3 : f32[1,1]
        %3 = multiply %1 %2 : f32[2,8]
        """,
    )


def test_exponentials_that_are_not_shifted_stay():
    x = given(2, 8)
    assert_unchanged(softmax.softmax, divide(ops.Exp(x), total(x)))


@pytest.mark.parametrize(("max_axes", "sum_axes"), [((0,), (1,)), ((0, 1), (0, 1))])
def test_the_maximum_and_the_sum_must_be_along_the_same_single_axis(max_axes, sum_axes):
    x = shifted(given(2, 8), max_axes)
    assert_unchanged(softmax.softmax, divide(ops.Exp(x), total(x, sum_axes)))
    assert_unchanged(softmax.log_softmax, subtract(x, ops.Log(total(x, sum_axes))))


def test_a_shifted_value_less_the_log_of_the_sum_becomes_a_log_softmax():
    x = shifted(given(2, 8))
    assert_prints(after(softmax.log_softmax, subtract(x, ops.Log(total(x)))), LOG_SOFTMAX)


def test_a_value_less_its_logsumexp_becomes_a_log_softmax():
    x = given(2, 8)
    log, peak = ops.Log(ops.Abs(total(shifted(x)))), ops.ReduceMax(x, (1,))
    assert_prints(after(softmax.log_softmax, subtract(x, add(log, peak))), LOG_SOFTMAX)
    assert_prints(after(softmax.log_softmax, subtract(x, add(peak, log))), LOG_SOFTMAX)


def test_a_value_less_the_logsumexp_of_another_stays():
    x = given(2, 8)
    logsumexp = add(ops.Log(total(shifted(x))), ops.ReduceMax(x, (1,)))
    assert_unchanged(softmax.log_softmax, subtract(given(2, 8), logsumexp))


def test_the_exponential_of_a_log_softmax_becomes_a_softmax():
    assert_prints(
        after(softmax.exp_of_log_softmax, ops.Exp(ops.LogSoftmax(given(2, 8), (1,)))),
        """
        %0 = input : f32[2,8]
        %1 = softmax %0 axes=(1,) : f32[2,8]
        """,
    )


def test_the_exponential_of_a_softmax_stays():
    assert_unchanged(softmax.exp_of_log_softmax, ops.Exp(ops.Softmax(given(2, 8), (1,))))
