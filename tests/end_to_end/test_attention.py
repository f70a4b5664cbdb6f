"""Attention moves neither its scores nor its cache, however the heads are grouped and the rows are written."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from support import assert_close, check, check_each, counting, normal, on_cpu, on_npu

BATCH, POSITIONS, GROUPS, HEADS, FEATURES = 3, 12, 2, 4, 8
PARAMS = {
    name: normal(32, heads * FEATURES, seed=i, scale=0.2)
    for i, (name, heads) in enumerate(zip("qkv", (4, 2, 2), strict=True))
}
CACHE = [normal(BATCH, POSITIONS, GROUPS, FEATURES, seed=seed) for seed in range(2)]


def by_library(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask)


def by_repeating(q, k, v, mask, repeat=lambda x: x.repeat(2, 2)):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, repeat(k))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, scores, -1e30)), repeat(v))


def by_einsum(q, k, v, mask):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(*q.shape[:2], GROUPS, -1, FEATURES), k)
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)), v)


def project(params, x):
    return [(x @ params[name]).reshape(*x.shape[:2], -1, FEATURES) for name in "qkv"]


WRITES = {
    "slice": lambda cache, row, at: lax.dynamic_update_slice(cache, row, (0, at[0], 0, 0)),
    "index": lambda cache, row, at: cache.at[:, at[0]].set(row[:, 0]),
    "vmap": jax.vmap(lambda cache, row, at: lax.dynamic_update_slice(cache, row, (at, 0, 0))),
    "vmap-index": jax.vmap(lambda cache, row, at: cache.at[at].set(row[0])),
    "arange": lambda cache, row, at: cache.at[jnp.arange(BATCH), at].set(row[:, 0]),
}


def decoder(attend, write):
    def step(params, cache, x, at):
        q, *rows = project(params, x)
        cache = [write(old, row, at) for old, row in zip(cache, rows, strict=True)]
        mask = (jnp.arange(POSITIONS) <= at[:, None])[:, None, None]
        return attend(q, *cache, mask).reshape(x.shape) @ params["q"], cache

    return step


@pytest.mark.parametrize("attend", [by_library, by_repeating, by_einsum])
def test_grouped_heads_are_one_op_with_one_mask(attend):
    def layer(params, x, mask):
        return attend(*project(params, x), mask).reshape(x.shape) @ params["q"]

    mask = normal(BATCH, 1, POSITIONS, POSITIONS) + 9 * np.eye(POSITIONS) > 0
    nodes = check(layer, PARAMS, x := normal(BATCH, POSITIONS, 32), mask)
    assert (nodes["attention"], nodes["transpose"]) == (1, 4), nodes
    (region,) = jax_npu.explain(layer, PARAMS, x, mask).to_dict()["regions"]
    assert region["input_bytes"] < x.nbytes + 1.1 * 4 * mask.size


def test_tiled_heads_are_not_taken_for_repeated_ones():
    def layer(params, x):
        q, k, v = project(params, x)
        return by_repeating(q[:, :1], k, v, True, lambda y: jnp.tile(y, (1, 1, 2, 1)))

    check(layer, PARAMS, normal(BATCH, POSITIONS, 32))


@pytest.mark.parametrize(
    ("attend", "write"), [*((by_library, write) for write in WRITES), (by_repeating, "vmap"), (by_einsum, "slice")]
)
def test_a_decode_step_is_one_region_that_returns_only_rows(attend, write):
    step = jax.jit(decoder(attend, WRITES[write]))
    arguments = jax_npu.freeze(PARAMS), CACHE, normal(BATCH, 1, 32), np.array([5, 0, 11], np.int32)
    nodes = check(step, *arguments)
    assert not {"update", "upsample"} & set(nodes), nodes
    (region,) = jax_npu.explain(step, *on_npu(arguments)).to_dict()["regions"]
    assert region["output_bytes"] < CACHE[0].nbytes / 2


@pytest.mark.parametrize("write", WRITES)
def test_a_row_out_of_range_is_clamped_or_dropped_on_the_device(write):
    positions = np.int32([(POSITIONS, -2, 4), (POSITIONS + 3, 0, -POSITIONS - 1), (2**31 - 1, -(2**31), 1)])
    check_each(decoder(by_library, WRITES[write]), (PARAMS, CACHE, normal(BATCH, 1, 32)), positions)


@pytest.mark.parametrize(
    ("write", "regions"),
    [
        (lambda y, at: y.at[jnp.arange(3), at].set(2 * y[:, 0]), 1),
        (lambda y, at: y.at[at % 3, jnp.arange(3)].set(2 * y[:, 0]), 2),
        (lambda y, at: y.at[at % 3, :, jnp.arange(3)].set(2 * y[..., 0]), 2),
        (lambda y, at: y.at[np.array([2, 0, 1]), at].set(2 * y[:, 0]), 2),
        (jax.vmap(lambda y, at: lax.dynamic_update_slice(y, 2 * y[:2], (at, 0))), 1),
        (lambda y, at: jax.vmap(lambda y, at: y.at[at % 3].set(2 * y[0]), (1, 0), 1)(y[:, :3], at), 1),
        (lambda y, at: jnp.stack([-y, y]).at[1, jnp.arange(3), at].set(2 * y[:, 0]).sum(0), 1),
    ],
    ids=["each", "some-columns", "some-features", "shuffled", "two-rows", "batch-second", "stacked"],
)
def test_other_writes_for_each_member_of_a_batch(write, regions):
    def model(w, x, at):
        return jnp.tanh(write(x @ w, at)) @ w

    check(model, normal(8, 8), normal(3, 5, 8), np.array([4, 0, 2], np.int32), regions=regions)


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("gtsr")][::3])
def test_any_order_of_a_product(order):
    def product(w, x, y):
        return jnp.einsum(f"bktgd,bksrd->bk{order}", x @ w, y)

    check(product, normal(4, 4), normal(2, 3, 5, 2, 4), normal(2, 3, 6, 3, 4))


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("first", [1, np.nan])
def test_attention_in_16_bits_is_one_region(dtype, first):
    def layer(params, x):
        return jax.nn.dot_product_attention(*project(params, x), is_causal=True)

    x = normal(BATCH, POSITIONS, 32)
    x[0, 0, 0] = first
    arguments = on_npu(jax.tree.map(lambda array: array.astype(dtype), (PARAMS, x)))
    with counting() as grown:
        actual = jax.jit(layer)(*arguments).astype(np.float32)
    assert [region["ops"]["attention"] for region in jax_npu.explain(layer, *arguments).to_dict()["regions"]] == [1]
    assert grown["host_fallbacks"] == np.isnan(first)
    assert_close(actual, on_cpu(layer, PARAMS, x), 2e-2)  # In f32, since the CPU backend refuses this in f16.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_gradient_of_attention_in_16_bits(dtype):
    gradient = jax.grad(lambda qkv: jax.nn.dot_product_attention(*qkv).astype(np.float32).var() * 1024)
    qkv = [normal(BATCH, POSITIONS, 2, 8, seed=seed) for seed in range(3)]
    with counting() as grown:
        actual = jax.jit(gradient)(on_npu([x.astype(dtype) for x in qkv]))
    assert grown["region_calls"] and not grown["host_fallbacks"]
    assert_close([x.astype(np.float32) for x in actual], on_cpu(gradient, qkv), 2e-2)


@pytest.mark.parametrize("queries", ["bhtd", "bthd"])
def test_as_many_heads_as_tokens(queries):
    def attend(q, k, v, mask):
        scores = jnp.where(mask, 0.3 * jnp.einsum(f"{queries},bhsd->bhts", q, k), -1e30)
        return jnp.einsum(f"bhts,bhsd->{'bthd' if queries == 'bhtd' else 'bhtd'}", jax.nn.softmax(scores), v)

    check(attend, *(normal(2, 4, 4, 8, seed=seed) for seed in range(3)), normal(2, 1, 4, 4) > -1)


def test_an_einsum_that_only_scales_is_no_matmul():
    def rotated(w, table, x):
        return jnp.einsum("bthd,td->bthd", (x @ w).reshape(2, 8, 4, 4), table).reshape(2, 8, 16) @ w

    assert check(rotated, normal(16, 16), normal(8, 4, seed=1), normal(2, 8, 16, seed=2))["matmul"] == 2


def test_a_repeated_matrix_is_not_taken_for_shared_keys():
    check(lambda x, y: x @ y.repeat(2, 0), normal(8, 2, 8), normal(4, 6))


def test_a_threshold_on_a_rows_peak_is_not_taken_for_a_guard():
    def thresholded(w, s):
        peak = (z := s @ w).max(-1, keepdims=True)
        powers = jnp.exp(z - peak)
        return jnp.where(peak > -1e4, powers / powers.sum(-1, keepdims=True), 0) @ w

    w, s = np.eye(16, dtype=np.float32), normal(4, 16)
    s[0] -= 2e4
    with counting() as grown:
        actual = jax.jit(thresholded)(*on_npu((w, s)))
    assert grown["device_flops"] and not np.asarray(actual)[0].any()
    assert_close(actual, on_cpu(thresholded, w, s))
