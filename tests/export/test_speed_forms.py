"""The quicker forms that only an exported model gets: that each is chosen, and that it keeps JAX's values."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from exported import assert_equal, exported_like_jax, on_cpu, run
from support import normal

WIDTH, HEADS, POSITIONS = 64, 4, 24


def shapes_of(model, kind):
    return Counter(tuple(op.output(0).shape) for op in model.get_ordered_ops() if op.get_type_name() == kind)


def dense(x, seed):
    return x @ normal(WIDTH, WIDTH, seed=seed, scale=0.1) + normal(WIDTH, seed=seed)


def norm(x, seed):
    return jax.nn.standardize(x, algorithm="stable") * normal(WIDTH, seed=seed) + normal(WIDTH, seed=seed + 1)


def step(keys, values, x, position):
    h = norm(x, 10)
    queries, new_keys, new_values = (dense(h, seed).reshape(1, -1, HEADS, WIDTH // HEADS) for seed in range(3))
    keys = lax.dynamic_update_slice(keys, new_keys, (0, position, 0, 0))
    values = lax.dynamic_update_slice(values, new_values, (0, position, 0, 0))
    seen = jnp.arange(POSITIONS) <= position + jnp.arange(x.shape[1])[:, None]
    attended = jax.nn.dot_product_attention(queries, keys, values, mask=seen[None, None])
    return x + dense(attended.reshape(x.shape), 3), keys, values


def inputs_of_step(tokens, position):
    cache = (normal(1, POSITIONS, HEADS, WIDTH // HEADS, seed=seed + abs(position)) for seed in range(2))
    return *cache, normal(1, tokens, WIDTH, seed=abs(position)), np.int32(position)


@pytest.mark.parametrize(("platform", "attention"), [("3720", (1, 1, 16, WIDTH)), ("4000", (1, HEADS, 1, 16))])
def test_a_token_attends_to_the_cache_that_it_returns(platform, attention, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)
    model = exported_like_jax(step, inputs_of_step(1, 5), *(inputs_of_step(1, n) for n in (0, 23, 40, -3)))
    assert shapes_of(model, "ScaledDotProductAttention") == {attention: 1}
    assert not shapes_of(model, "Concat") and not shapes_of(model, "ScatterUpdate")
    assert not shapes_of(model, "Greater") and (platform == "3720" or not shapes_of(model, "Subtract"))
    (normalised,) = (op for op in model.get_ordered_ops() if op.get_type_name() == "MVN")
    assert "Multiply" not in {x.get_node().get_type_name() for x in normalised.output(0).get_target_inputs()}


def test_several_new_rows_are_gathered_and_the_sum_has_the_shape_of_an_image():
    model = exported_like_jax(step, inputs_of_step(16, 5), *(inputs_of_step(16, n) for n in (0, 8, 40, -3)))
    assert set(shapes_of(model, "ScatterUpdate")) == {(POSITIONS,)}
    assert shapes_of(model, "Add")[1, 4, 4, WIDTH] == 1


def test_a_long_row_is_selected_along_one_axis():
    def write(cache, row, position):
        return cache.at[:, position].set(row)

    inputs = [(normal(2, 5, 8, 64), normal(2, 8, 64, seed=1), np.int32(n)) for n in (1, 4, -2, 5)]
    assert shapes_of(exported_like_jax(write, *inputs), "Select")[2, 5, 1, 512] == 1


def test_a_cache_that_is_not_returned_is_not_written():
    model = exported_like_jax(lambda *inputs: step(*inputs)[0], inputs_of_step(1, 5), inputs_of_step(1, 23))
    assert all(np.prod(shape) < POSITIONS * WIDTH for shape in shapes_of(model, "Select"))


def test_an_encoders_look_up_and_pooling():
    def embed(table, ids, mask):
        rows = jnp.take(table, ids, axis=0)
        x = norm(rows[:, :16], 10)  # The sum reads this norm too, so its gain cannot fold.
        return ((x + dense(x, 0)) * mask[..., None]).sum(1), rows

    table, mask = normal(50, WIDTH), np.float32(np.arange(16) < 9)[None]
    model = jax_npu.to_openvino(embed, table, np.arange(20, dtype=np.int32)[None], mask)
    ids = np.int32([[*range(30, 46), -50, -51, 49, 50]])
    assert not shapes_of(model, "ReduceSum") and not shapes_of(model, "LogicalAnd")
    assert_equal(run(model, ids, 1 - mask), on_cpu(embed, table, ids, 1 - mask))
