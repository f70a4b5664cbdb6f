import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, concat, multiply, narrow, subtract, transpose
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.passes.fold.tables import scale_tables
from small_graphs import after, assert_unchanged, given, leaves_of, values_of
from support import check, normal


def by_halves(x):
    (a, b), cos, sin = (narrow(x, 3, *span) for span in ((0, 2), (2, 4))), given(1, 5, 1, 2), given(1, 5, 1, 2)
    return concat([subtract(multiply(a, cos), multiply(b, sin)), add(multiply(b, cos), multiply(a, sin))], 3)


def by_a_turn(x):
    turned = concat([multiply(narrow(x, 3, 2, 4), -1), narrow(x, 3, 0, 2)], 3)
    return add(multiply(given(1, 5, 1, 4), x), multiply(turned, given(1, 5, 1, 4)))


def scores(rotated, scale=0.5, flags=(2, 1, 5, 1)):
    queries = transpose(multiply(rotated, scale), (0, 2, 1, 3))
    return ops.Matmul(multiply(queries, given(*flags)), given(2, 3, 4, 6))


def projected():
    return ops.Tanh(given(2, 5, 3, 4))


@pytest.mark.parametrize("rotate", [by_halves, by_a_turn])
def test_the_scale_and_the_flags_move_into_the_tables(rotate):
    (node,) = after(scale_tables, graph := scores(rotate(projected())))
    assert isinstance(node.x, ops.Transpose) and isinstance(node.x.x, ops.Add | ops.Concat)
    assert sum(isinstance(x, ops.ForHost) for x in nodes_of([node])) == 2
    inlined = after(lambda x: x.x if isinstance(x, ops.ForHost) else None, node)
    expected, actual = (values_of(outputs, leaves_of([graph])) for outputs in ([graph], inlined))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_factors_stay_where_the_tables_would_grow_or_lose_digits_or_others_read_the_embedding():
    assert_unchanged(scale_tables, scores(by_halves(projected()), scale=1e-4, flags=(1, 3, 5, 1)))
    assert_unchanged(scale_tables, scores(rotated := by_halves(projected())), rotated)
    assert_unchanged(scale_tables, scores(add(multiply(projected(), given(1, 5, 1, 4)), projected())))


def test_a_row_that_is_masked_throughout_still_weighs_all_keys_alike():
    def attend(x, weights, angles, keep):
        q, k, v = (y.reshape(2, 6, 2, 8) for y in jnp.split(x @ weights, 3, -1))
        turned = jnp.concatenate([-q[..., 4:], q[..., :4]], -1)
        q = q * jnp.cos(angles) + turned * jnp.sin(angles)
        return jax.nn.dot_product_attention(q, k, v, mask=keep[:, None, None], is_causal=True)

    keep = np.arange(6) >= np.array([[0], [2]])  # The second sequence is padded on the left.
    kinds = check(attend, normal(2, 6, 16), normal(16, 48, scale=0.3), normal(6, 1, 8), keep)
    assert kinds["multiply"] == 3  # They are the sign, the sine and the cosine.
