import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, narrow
from jax_npu.compiler.ir.printer import printed
from small_graphs import after, assert_unchanged, given


def rotated(cos, sin, second=lambda b: b):
    x = ops.Tanh(given(3, 100))
    a, b = narrow(x, 1, 0, 50), second(narrow(x, 1, 50, 100))
    halves = (
        ops.Subtract(ops.Multiply(a, cos), ops.Multiply(b, sin)),
        ops.Add(ops.Multiply(b, cos), ops.Multiply(a, sin)),
    )
    return concat(halves, 1)


def test_the_host_makes_the_matrix_and_scales_it():
    scaled = ops.Multiply(ops.Reshape(rotated(given(1, 50), given(1, 50)), (1, 3, 100)), given(1, 1, 1))
    assert [line.split()[2] for line in printed(after("find-rotary", scaled))[-4:]] == [
        "for_host",
        "transpose",
        "matmul",
        "reshape",
    ]


@pytest.mark.parametrize(
    "graph",
    [
        rotated(given(3, 50), given(3, 50)),
        rotated(ops.Tanh(given(1, 50)), given(1, 50)),
        rotated(given(1, 50), given(1, 50), ops.Abs),
        rotated(given(1, 50), given(1, 50), lambda b: ops.Add(b, given(1, 50))),
    ],
    ids=["angles for each row", "a factor from the device", "not linear", "a shift"],
)
def test_a_near_miss(graph):
    assert_unchanged("find-rotary", graph)
