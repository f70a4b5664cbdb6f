import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, multiply
from jax_npu.compiler.ir.printer import printed
from small_graphs import assert_prints, given


def test_nodes_are_numbered_inputs_first_and_defaults_are_left_out():
    x = given(2, 3)
    assert_prints(
        [ops.Greater(ops.LayerNorm(x, (1,), 1e-5), multiply(x, constant([[1, 2, 0.5]])))],
        """
        %0 = input : f32[2,3]
        %1 = layer_norm %0 axes=(1,) epsilon=1e-05 : f32[2,3]
        %2 = constant [1,2,0.5] : f32[1,3]
        %3 = multiply %0 %2 : f32[2,3]
        %4 = greater %1 %3 : bool[2,3]
        """,
    )


def test_a_large_constant_prints_as_a_digest_of_its_values():
    weights = np.arange(4096.0).reshape(64, 64)
    first, same, other = (printed([constant(w)])[0] for w in (weights, np.asfortranarray(weights), weights.T))
    assert first == same != other
    assert len(first) < 40
