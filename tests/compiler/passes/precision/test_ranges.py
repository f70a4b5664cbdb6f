from dataclasses import replace

import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply, subtract
from jax_npu.compiler.ir.graph import Unsupported
from small_graphs import after, assert_unchanged, given


def culprits(output):
    with pytest.raises(Unsupported) as refusal:
        after("check-ranges", output)
    return refusal.value.culprits


@pytest.mark.parametrize("factor", [1e5, 1e-6])
def test_a_factor_that_is_too_large_or_too_small_is_refused(factor):
    product = replace(multiply(given(4), factor), origin="product")
    assert culprits(product) == {"product": f"a weight or constant of {factor:g} is beyond half precision"}


def test_the_largest_half_and_a_tiny_addend_are_accepted():
    assert_unchanged("check-ranges", add(multiply(given(4), 65504), 1e-9))


def test_a_pad_with_a_large_fill_is_refused():
    padded = ops.Pad(given(4), ((1, 1),), -1e9, origin="pad")
    assert culprits(padded) == {"pad": "a weight or constant of -1e+09 is beyond half precision"}


def test_a_mask_may_be_lower_than_half_precision_holds():
    assert_unchanged("check-ranges", ops.Add(given(2), constant([0, -1e30]), is_mask=True))


def test_every_op_from_a_tiny_epsilon_to_its_logarithm_is_refused():
    guarded = replace(add(given(4), 1e-9), origin="add")
    logarithm = ops.Log(ops.Abs(guarded, origin="abs"), origin="log")
    reason = "an epsilon of 1e-09 is too small for half precision"
    assert culprits(ops.Relu(logarithm, origin="relu")) == {"add": reason, "abs": reason, "log": reason}


def test_a_tiny_epsilon_that_the_host_added_counts_too():
    logarithm = ops.Log(given(4, epsilons=(1e-9,)), origin="log")
    assert culprits(logarithm) == {"log": "an epsilon of 1e-09 is too small for half precision"}


def test_the_usual_epsilon_is_accepted():
    assert_unchanged("check-ranges", ops.Log(add(given(4), 1e-6)))


def test_a_tiny_epsilon_in_the_denominator_of_a_softmax_is_accepted():
    x = given(4)
    power = ops.Exp(subtract(x, ops.ReduceMax(x, (0,))))
    assert_unchanged("check-ranges", ops.Divide(power, add(ops.ReduceSum(power, (0,)), 1e-9)))
