import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import concat, multiply, narrow
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.printer import printed
from small_graphs import after, assert_unchanged, given


def rotated(cos, sin, second=lambda b: b):
    x = ops.Tanh(given(3, 2 * (half := cos.shape[1])))
    a, b = narrow(x, 1, 0, half), second(narrow(x, 1, half, 2 * half))
    halves = (
        ops.Subtract(ops.Multiply(a, cos), ops.Multiply(b, sin)),
        ops.Add(ops.Multiply(b, cos), ops.Multiply(a, sin)),
    )
    return concat(halves, 1)


def test_the_host_makes_the_matrix_and_scales_it():
    scaled = ops.Multiply(ops.Reshape(rotated(given(1, 25), given(1, 25)), (1, 3, 50)), given(1, 1, 1))
    assert [line.split()[2] for line in printed(after("find-rotary", scaled))[-4:]] == [
        "for_host",
        "transpose",
        "matmul",
        "reshape",
    ]


def test_the_device_makes_one_wide_matrix_for_all_layers_and_scales_it():
    angles = given(1, 128), given(1, 128)
    layers = (multiply(ops.Reshape(rotated(*angles), (1, 3, 256)), 0.25) for _ in range(2))
    nodes = nodes_of(after("find-rotary", *layers))
    first, second = (node.y for node in nodes if isinstance(node, ops.Matmul))
    assert first is second and isinstance(first, ops.Multiply) and ops.ForHost not in map(type, nodes)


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
