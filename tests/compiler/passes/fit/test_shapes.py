import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant
from small_graphs import after, assert_prints, assert_unchanged, given, leaves_of, values_of


def attention(tokens, values):
    return ops.Attention(given(2, 3, tokens, 4), given(*values.shape), values, given(2, 1, tokens, values.shape[2]))


UNFIT = {
    "rms norm": ops.RmsNorm(given(2, 3, 4, 8), (3,), 0.5),
    "slice": ops.Slice(given(2, 6, 7), (range(2), range(1, 6, 2), range(0, 7, 3))),
    "shared keys": ops.Matmul(given(2, 3, 4, 8), given(2, 1, 5, 8), (False, True)),
    "transposed shared keys": ops.Matmul(given(2, 3, 4, 8), ops.Transpose(given(2, 1, 5, 8), (0, 1, 3, 2))),
    "scaled rows of heads": ops.Multiply(ops.Reshape(attention(5, given(2, 3, 6, 4)), (2, 15, 4)), given(2, 15, 1)),
    "attention": attention(5, given(2, 1, 6, 4)),
    "transpose": ops.Transpose(given(2, 3, 1, 4, 5, 6), (0, 4, 5, 2, 1, 3)),
}


@pytest.mark.parametrize("name", UNFIT)
def test_an_op_is_computed_in_another_shape_and_keeps_its_values(name):
    fitted = after("fit-shapes", graph := UNFIT[name])
    assert isinstance(fitted[0], ops.Reshape)
    expected, actual = (values_of(outputs, leaves_of([graph])) for outputs in ([graph], fitted))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_ranges_of_a_quantiser_move_to_axis_1():
    low, high = constant([[[-1, -2]]]), constant([[[1, 2]]])
    assert_prints(
        after("fit-shapes", ops.FakeQuantize(given(3, 4, 2), low, high, low, high, 255)),
        """
        %0 = input : f32[3,4,2]
        %1 = reshape %0 : f32[12,2,1,1]
        %2 = constant [-1,-2] : f32[1,2,1,1]
        %3 = constant [1,2] : f32[1,2,1,1]
        %4 = fake_quantize %1 %2 %3 %2 %3 levels=255 : f32[12,2,1,1]
        %5 = reshape %4 : f32[3,4,2]
        """,
    )


def test_an_op_that_fits_stays():
    assert_unchanged("fit-shapes", ops.Transpose(given(2, 3, 4, 5, 6), (4, 3, 2, 1, 0)))
    assert_unchanged("fit-shapes", ops.Matmul(given(2, 3, 4, 8), given(2, 3, 5, 8), (False, True)))
