import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.types import BOOL, I32
from jax_npu.compiler.ir.verify import verify
from small_graphs import given

FAULTS = {
    "ranks that differ": (lambda: ops.Add(given(3, 3), given(3)), "shapes"),
    "a reshape to another size": (lambda: ops.Reshape(given(2, 3), (5,)), "shapes"),
    "a broadcast that repeats": (lambda: ops.Broadcast(given(2), (4,)), "shapes"),
    "an axis taken twice": (lambda: ops.Transpose(given(2, 3), (0, 0)), "shapes"),
    "an axis that is not there": (lambda: ops.ReduceSum(given(2, 3), (2,)), "shapes"),
    "a slice past the end": (lambda: ops.Slice(given(4), (range(2, 6),)), "shapes"),
    "parts that do not line up": (lambda: ops.Concat((given(2, 3), given(2, 4)), 0), "shapes"),
    "inner lengths that differ": (lambda: ops.Matmul(given(2, 3), given(4, 2)), "shapes"),
    "a softmax along two axes": (lambda: ops.Softmax(given(2, 3), (0, 1)), "shapes"),
    "negative padding": (lambda: ops.Pad(given(4), ((-1, 0),), 0.0), "shapes"),
    "rows of another length": (lambda: ops.Update(given(4, 3), given(2, dtype=I32), given(2, 2), 0), "shapes"),
    "arithmetic on booleans": (lambda: ops.Exp(given(2, dtype=BOOL)), "dtype"),
    "floats as a condition": (lambda: ops.Select(given(2), given(2), given(2)), "dtype"),
    "floats as positions": (lambda: ops.Take(given(4), given(2), 0), "dtype"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_deep_in_a_graph(name):
    build, word = FAULTS[name]
    with pytest.raises(ValueError, match=word):
        verify([ops.Relu(ops.Tanh(build()))])


def test_an_operand_that_was_changed_in_place_is_found():
    node = ops.Exp(given(2))
    node.x = given(3)
    with pytest.raises(ValueError, match="not its operands"):
        verify([node])


def test_a_temporary_op_may_not_reach_the_model():
    verify([node := ops.Log1p(given(2))])
    with pytest.raises(ValueError, match=r"log1p.*no pass has replaced it"):
        verify([node], is_final=True)
