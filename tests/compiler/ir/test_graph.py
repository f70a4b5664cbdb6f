import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from small_graphs import after, assert_prints, given


def test_equal_nodes_become_one_and_count_their_users():
    x = given(2)
    (total,) = rewrite([ops.Add(ops.Swish(x, 1.0), ops.Add(ops.Swish(x, 1.0), ops.Swish(x, 2.0)))])
    assert total.x is total.y.x is not total.y.y
    assert (total.x.users, total.y.y.users) == (2, 1)


def test_rules_apply_to_replacements_which_keep_the_origin():
    def step(node):
        replacement = {ops.Sin: ops.Cos, ops.Cos: ops.Tanh}.get(type(node))
        return replacement and replacement(node.x)

    outputs = after(step, ops.Sin(given(2), origin="the user's op"))
    assert_prints(outputs, "%0 = input : f32[2]\n%1 = tanh %0 : f32[2]")
    assert outputs[0].origin == "the user's op"


def test_a_graph_may_be_deeper_than_pythons_stack():
    node = given(2)
    for _ in range(5000):
        node = ops.Tanh(node)
    assert len(nodes_of(rewrite([node]))) == 5001


def test_large_constants_merge_only_if_all_their_bits_are_equal():
    values = np.zeros((3, 100, 100), np.float32)
    values[2, 77, 31] = -0.0
    first, second, third = rewrite([ops.Constant(value) for value in values])
    assert first is second and first is not third
