from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, multiply, narrow
from jax_npu.compiler.passes.tune.masks_and_projections import mask_as_channel, split_projection
from jax_npu.target import Target
from small_graphs import after, assert_unchanged, given
from support import check, into_a_dot, normal

from_128_tokens = partial(mask_as_channel, target=Target("5010"))


def attention(queries=128, mask=(2, 1, 1, 128)):
    return ops.Attention(given(2, 3, queries, 24), given(2, 3, 128, 24), given(2, 3, 128, 24), given(*mask), True)


def test_a_mask_of_keys_becomes_a_feature():
    (node,) = after(from_128_tokens, attention())
    assert (node.queries.shape, node.keys.shape, node.bias) == ((2, 3, 128, 32), (2, 3, 128, 32), None)


@pytest.mark.parametrize("change", [{"queries": 1}, {"mask": (2, 1, 128, 128)}, {"mask": (2, 3, 1, 128)}])
def test_other_masks_stay(change):
    assert_unchanged(from_128_tokens, attention(**change))


def test_the_feature_masks_the_same_keys(monkeypatch):
    def attend(q, k, v, keep):
        return jax.nn.dot_product_attention(q, k, v, mask=keep[:, None, None])

    monkeypatch.setenv("JAX_NPU_PLATFORM", "5010")
    keep = np.arange(128) < np.array([[100], [0]])  # The second sequence has no key at all.
    q, k, v = normal(3, 2, 128, 2, 8)
    assert check(attend, q, k, v, keep)["concat"] == 3


def slices(width=256, parts=3):
    whole = add(ops.Matmul(given(1, 8), constant(normal(8, parts * width))), constant(normal(1, parts * width)))
    return [narrow(whole, 1, part * width, (part + 1) * width) for part in range(parts)]


def test_queries_keys_and_values_get_their_own_layers_and_the_scale_folds():
    q, k, v = slices()
    weights = q.x.x.y.value
    layers = [node.x for node in after("split-projections", multiply(q, 0.125), k, v)]
    np.testing.assert_array_equal(np.hstack([x.y.value for x in layers]), weights * np.repeat([0.125, 1, 1], 256))


def test_narrow_layers_and_other_slices_stay():
    assert_unchanged(split_projection, *slices(width=64))
    assert_unchanged(split_projection, *slices(parts=2))
    assert_unchanged(split_projection, *(thirds := slices()), thirds[0].x)


def test_the_split_layers_give_the_same_values():
    weights, bias = normal(16, 768, scale=0.2), normal(768)

    def gate(x):
        q, k, v = jnp.split(x @ weights + bias, 3, -1)
        return into_a_dot(jnp.tanh(q * 0.125) * k + v)

    assert check(gate, normal(4, 16))["matmul"] == 3 + 1
