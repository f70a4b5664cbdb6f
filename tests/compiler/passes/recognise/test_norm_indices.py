from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import narrow
from jax_npu.compiler.passes.recognise import norms
from small_graphs import given


def traced(node):
    source, places = norms.trace(node)
    return source, places.tolist()


def test_elements_are_followed_through_a_reshape_and_a_transpose():
    x = given(6)
    assert traced(ops.Transpose(ops.Reshape(x, (2, 3)), (1, 0))) == (x, [[0, 3], [1, 4], [2, 5]])


def test_a_broadcast_and_an_upsample_repeat_elements():
    x = given(1, 2)
    assert traced(ops.Broadcast(x, (2, 2))) == (x, [[0, 1], [0, 1]])
    assert traced(ops.Upsample(x, (1, 4))) == (x, [[0, 0, 1, 1]])


def test_the_trace_stops_at_any_other_op():
    part = narrow(given(4), 0, 2, 4)
    assert traced(ops.Reshape(part, (2, 1))) == (part, [[0], [1]])
