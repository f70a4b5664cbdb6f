import math

import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add
from jax_npu.compiler.passes.normalise import compounds
from small_graphs import after, assert_prints, assert_unchanged, given

IN_NUMPY = {
    ops.Constant: lambda node: node.value,
    ops.Clamp: lambda node, x: np.clip(x, node.low, node.high),
    ops.Exp: lambda _, x: np.exp(x),
    ops.Less: lambda _, x, y: x < y,
    ops.Log: lambda _, x: np.log(x),
    ops.Minimum: lambda _, x, y: np.minimum(x, y),
}


def evaluated(node, x):
    """The node's value in f32, if its one input is x. A series is too long to check in print."""
    if isinstance(node, ops.Input):
        return x
    operands = [evaluated(operand, x) for operand in node.inputs]
    return IN_NUMPY[type(node)](node, *operands) if type(node) in IN_NUMPY else type(node).fold(*operands)


@pytest.mark.parametrize(
    "op, exact, points",
    [
        (ops.Expm1, math.expm1, [-3, -0.26, -0.24, -1e-9, 0, 1e-9, 0.24, 0.26, 3]),
        (ops.Log1p, math.log1p, [-0.9, -0.26, -0.24, -1e-9, 0, 1e-9, 0.24, 0.26, 100]),
        (ops.Erfc, math.erfc, [-20, -1, 0, 0.5, 2, 5, 8]),
    ],
)
def test_a_compound_keeps_its_digits_where_its_result_is_tiny(op, exact, points):
    (y,) = after("spell-out-compounds", op(given(len(points))))
    np.testing.assert_allclose(evaluated(y, np.float32(points)), [exact(x) for x in points], rtol=1e-5)


def test_tanh_plus_one_becomes_a_sigmoid():
    assert_prints(
        after("spell-out-compounds", add(ops.Tanh(given(4)), 1)),
        """
        %0 = input : f32[4]
        %1 = constant 2 : f32[1]
        %2 = multiply %0 %1 : f32[4]
        %3 = sigmoid %2 : f32[4]
        %4 = multiply %3 %1 : f32[4]
        """,
    )


def test_tanh_plus_two_stays():
    assert_unchanged(compounds.spell_out, add(ops.Tanh(given(4)), 2))


def test_a_tanh_with_another_user_stays():
    tanh = ops.Tanh(given(4))
    assert_unchanged(compounds.spell_out, add(tanh, 1), tanh)
