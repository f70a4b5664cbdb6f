from dataclasses import dataclass, replace

import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply
from jax_npu.compiler.ir.types import BF16, F32
from small_graphs import after, assert_prints, assert_unchanged, given


@dataclass(frozen=True)
class Origin:
    dtype: np.dtype
    is_dot: bool = False


def relu(x):
    return elementwise(ops.Maximum, x, 0)


def sigmoid(x):
    return divide(1, add(ops.Exp(multiply(x, -1)), 1))


def gelu(x, scale=0.5**0.5):
    return multiply(multiply(x, 0.5), add(ops.Erf(multiply(x, scale)), 1))


def softplus(x):
    return add(relu(x), ops.Log1p(ops.Exp(multiply(ops.Abs(x), -1))))


SPELLINGS = {
    "relu %0": relu,
    "sigmoid %0": sigmoid,
    "softplus %0": softplus,
    "gelu %0 mode=erf": gelu,
    "mish %0": lambda x: multiply(x, ops.Tanh(softplus(x))),
    "clamp %0 low=0 high=6": lambda x: elementwise(ops.Minimum, relu(x), 6),
    "swish %0 beta=1.702": lambda x: multiply(x, sigmoid(multiply(x, 1.702))),
    "leaky_relu %0 slope=0.25": lambda x: ops.Select(elementwise(ops.Greater, x, 0), x, multiply(x, 0.25)),
}


@pytest.mark.parametrize("activation", SPELLINGS)
def test_a_spelled_out_activation_becomes_one_op(activation):
    assert_prints(
        after("find-activations", SPELLINGS[activation](given(8))),
        f"""
        %0 = input : f32[8]
        %1 = {activation} : f32[8]
        """,
    )


def test_a_constant_may_be_off_by_the_rounding_of_the_programs_dtype_and_no_more():
    rounded = gelu(given(8), scale=0.70703125)
    assert_prints(
        after("find-activations", replace(rounded, origin=Origin(BF16))),
        """
        %0 = input : f32[8]
        %1 = gelu %0 mode=erf : f32[8]
        """,
    )
    assert_unchanged("find-activations", replace(rounded, origin=Origin(F32)))


def test_a_softplus_that_overflows_stays():
    assert_unchanged("find-activations", ops.Log1p(ops.Exp(given(8))))


def test_a_function_that_equals_relu_only_at_the_samples_stays():
    x = given(8)
    assert_unchanged("find-activations", multiply(x, ops.ToFloat(elementwise(ops.Greater, x, 1))))


def test_a_function_of_two_values_stays():
    assert_unchanged("find-activations", multiply(given(8), ops.Sigmoid(given(8))))
