"""However a decoder writes and reads its KV cache, the device neither writes, transposes nor repeats it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.ir import ops
from jax_npu.jax_bridge import host
from support import PORT_BYTES, assert_close, check, counting, normal, on_cpu, on_npu, places

LAYERS, BATCH, POSITIONS, HEADS, FEATURES = 2, 2, 200, 4, 8
WIDTH = HEADS * FEATURES


def by_library(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask)


def by_repeating(q, k, v, mask, cap=lambda scores: scores):
    k, v = (x.repeat(HEADS // x.shape[2], 2) for x in (k, v))
    scores = cap(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, scores, -1e30)), v)


def by_einsum(q, k, v, mask):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(*q.shape[:2], k.shape[2], -1, FEATURES), k)
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(scores + jnp.where(mask[:, None], 0, -jnp.inf)), v)


def with_soft_cap(q, k, v, mask):
    return by_repeating(q, k, v, mask, lambda scores: 5 * jnp.tanh(scores / 5))


def by_slice(cache, rows, at, axis):
    return lax.dynamic_update_slice_in_dim(cache, rows, at[0, 0], axis)


def by_list(cache, rows, at, axis):
    return cache.at[:, at[0]].set(rows)


def by_where(cache, rows, at, axis):
    return jnp.where((jnp.arange(POSITIONS) == at)[..., None, None], rows, cache)


def by_sequence(cache, rows, at, axis):
    return cache.at[jnp.arange(BATCH), at[:, 0]].set(rows[:, 0])


def decoder(attend=by_library, write=by_slice, groups=2, axis=1, window=POSITIONS, scan=False):
    """A step, its weights and its cache, which has its positions along `axis`."""

    def layer(x, at, params, cache):
        q, *rows = ((x @ params[name]).reshape(*x.shape[:2], -1, FEATURES) for name in "qkv")
        cache = [write(old, row.swapaxes(1, axis), at, axis) for old, row in zip(cache, rows, strict=True)]
        age = at[:, None, :, None] - jnp.arange(POSITIONS)
        attended = attend(q, *(each.swapaxes(1, axis) for each in cache), (age >= 0) & (age < window))
        return x + attended.reshape(x.shape) @ params["o"], cache

    def step(params, cache, x, at):
        if scan:
            return lax.scan(lambda x, pair: layer(x, at, *pair), x, (params, cache))
        updated = []
        for pair in zip(params, cache, strict=True):
            x, new = layer(x, at, *pair)
            updated.append(new)
        return x, updated

    widths = {"q": WIDTH, "k": groups * FEATURES, "v": groups * FEATURES, "o": WIDTH}
    params = {name: normal(LAYERS, WIDTH, n, seed=i, scale=0.2) for i, (name, n) in enumerate(widths.items())}
    cache = [normal(LAYERS, BATCH, POSITIONS, groups, FEATURES, seed=i).swapaxes(2, axis + 1) for i in range(2)]
    if not scan:
        params, cache = ([jax.tree.map(lambda x, i=i: x[i], tree) for i in range(LAYERS)] for tree in (params, cache))
    return step, params, cache


def run(step, params, cache, positions):
    """Compares each call with the CPU backend. Returns the graph's nodes, and the bytes that later calls copied."""
    function, (weights, placed), copied = jax.jit(step, donate_argnums=1), on_npu((params, cache)), []
    for seed, at in enumerate(positions):
        x, at = (
            normal(BATCH, np.shape(at)[-1], WIDTH, seed=seed),
            np.broadcast_to(np.int32(at), (BATCH, np.shape(at)[-1])),
        )
        with counting() as grown:
            actual, placed = function(weights, placed, x, at)
        expected, cache = on_cpu(step, params, cache, x, at)
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert_close((actual, placed), (expected, cache))
        copied.append(grown["bytes_copied"])
    (region,) = jax_npu.explain(function, weights, placed, x, at)._formats
    return region.nodes, max(copied[1:])


DECODERS = {
    "by the library": {},
    "by repeating": {"attend": by_repeating},
    "by einsum": {"attend": by_einsum},
    "soft cap": {"attend": with_soft_cap},
    "heads first": {"axis": 2},
    "heads first, by repeating": {"axis": 2, "attend": by_repeating},
    "multi-query": {"groups": 1},
    "ungrouped": {"groups": HEADS, "attend": by_repeating},
    "sliding window": {"window": 9},
    "scan": {"scan": True},
    "listed rows": {"write": by_list},
}
ONE_ROW = {"where": {"write": by_where}, "by sequence": {"write": by_sequence, "attend": by_repeating}}


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "tokens"), [*((name, n) for name in DECODERS for n in (1, 5)), *((name, 1) for name in ONE_ROW)]
)
def test_the_cache_is_only_read(name, tokens):
    step, params, cache = decoder(**(DECODERS | ONE_ROW)[name])
    apart = np.arange(BATCH)[:, None] * (name in ONE_ROW)
    nodes, copied = run(step, params, cache, [start + apart + np.arange(tokens) for start in (0, 5, 190, 3)])
    sizes = [x.size for x in jax.tree.leaves(cache)]
    assert copied < PORT_BYTES * sum(sizes) / 2
    # What is left is the join of the old rows with the new ones, and a transpose that its matmul absorbs.
    large = [node for node in nodes if node.size >= sum(sizes) / LAYERS / 2 and POSITIONS in node.shape]
    assert all(isinstance(node, ops.Input | ops.Reshape | ops.Slice) for node in large), large


def test_a_position_that_is_listed_twice_counts_once():
    step, params, cache = decoder(write=by_list)
    run(step, params, cache, [[3, 4, 4], [7, 7, 7]])


@pytest.mark.parametrize("write", [by_slice, by_where, by_sequence])
def test_a_row_beyond_the_cache_or_with_nothing_to_attend_to(write):
    run(*decoder(write=write, window=9), [[POSITIONS], [POSITIONS + 20], [-1], [4]])


def test_a_prompt_and_its_tokens_want_one_layout():
    step, params, cache = decoder()
    function, (weights, placed) = jax.jit(step, donate_argnums=1), on_npu((params, cache))
    for at in (np.arange(6), [6], np.arange(7, 13)):
        with counting() as grown:
            _, placed = function(weights, placed, normal(BATCH, len(at), WIDTH), np.int32([at] * BATCH))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert at[0] == 0 or grown["bytes_copied"] < PORT_BYTES * sum(x.size for x in jax.tree.leaves(cache)) / 2


@pytest.mark.parametrize("device", ["emulator", "emulator-fp16"])
def test_the_host_checks_a_compressed_step_in_the_layout_of_its_ports(device, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", device)
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    step, params, cache = decoder()
    arguments = jax_npu.freeze(params, "int8"), on_npu(cache), normal(BATCH, 1, WIDTH), np.int32([[150], [150]])
    with counting() as grown:
        jax.jit(step)(*arguments)
    assert (grown["host_checks"], grown["host_fallbacks"]) == (1, 0)
    (region,) = jax_npu.explain(step, *arguments).to_dict()["regions"]
    assert 0 < region["quantization_error"] < 0.02


@pytest.mark.parametrize(
    "pick",
    [lambda y, at: y[:, -1], lambda y, at: y[:, at], lambda y, at: lax.dynamic_slice_in_dim(y, at, 1, 1)],
    ids=["last", "index", "dynamic_slice"],
)
def test_the_head_is_computed_for_one_token_only(pick):
    def model(params, x, at):
        return pick(jnp.tanh(jnp.tanh(x @ params[0]) @ params[1] + 1), at)

    arguments = [normal(8, 8), normal(8, 300)], normal(1, 20, 8), np.int32(7)
    (region,) = jax_npu.explain(model, *on_npu(arguments))._formats
    assert max(node.size for node in region.nodes if isinstance(node, ops.Matmul)) == 300
    assert_close(jax.jit(model)(*on_npu(arguments)), on_cpu(model, *arguments))


def by_halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def by_swapping_halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return x * jnp.tile(cos, 2) + jnp.concatenate([sin, sin], -1) * jnp.concatenate([-b, a], -1)


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def in_pairs(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def of_half_the_features(x, cos, sin):
    return jnp.concatenate([by_halves(x[..., :4], cos[..., :2], sin[..., :2]), x[..., 4:]], -1)


@pytest.mark.thinned
@pytest.mark.parametrize("rotate", [by_halves, by_swapping_halves, interleaved, in_pairs, of_half_the_features])
@pytest.mark.parametrize(("tokens", "heads"), [(1, HEADS), (1, 1), (40, HEADS)])
def test_the_rotary_embedding_of_one_token_is_one_matmul(rotate, tokens, heads):
    def model(params, x, at):
        angles = (at + jnp.arange(tokens))[:, None, None] * 100.0 ** -np.linspace(0, 1, FEATURES // 2)
        turned = rotate((x @ params[0]).reshape(BATCH, tokens, heads, FEATURES), jnp.cos(angles), jnp.sin(angles))
        return turned.reshape(BATCH, tokens, -1) @ params[1]

    arguments = [normal(8, heads * FEATURES), normal(heads * FEATURES, 8)], normal(BATCH, tokens, 8), np.int32(77)
    (region,) = jax_npu.explain(model, *on_npu(arguments))._formats
    assert any(isinstance(node, ops.Slice) for node in region.nodes) == (tokens > 1)
    assert_close(jax.jit(model)(*on_npu(arguments)), on_cpu(model, *arguments))


@pytest.mark.parametrize("tokens", [1, 40])
def test_layers_that_each_compute_the_same_angles_share_their_inputs(tokens):
    def model(layers, x, at):
        for w in layers:
            angles = (at + jnp.arange(tokens))[:, None, None] * 100.0 ** -np.linspace(0, 1, FEATURES // 2)
            heads = (x @ w[0]).reshape(BATCH, tokens, HEADS, FEATURES)
            x = jnp.tanh(by_halves(heads, jnp.cos(angles), jnp.sin(angles)).reshape(x.shape) @ w[1])
        return x

    def bytes_for_a_call(depth):
        width = HEADS * FEATURES
        arguments = list(normal(depth, 2, width, width) / width**0.5), normal(BATCH, tokens, width), np.int32(77)
        function, (layers, x, at) = jax.jit(model), on_npu(arguments)
        function(layers, x, at + 1)
        with counting() as grown:
            actual = function(layers, x, at)
        assert grown["region_calls"] == 1 and grown["host_fallbacks"] == 0
        assert_close(actual, on_cpu(model, *arguments))
        return grown["bytes_copied"]

    assert bytes_for_a_call(4) == bytes_for_a_call(1)


def test_stacked_gains_are_not_taken_for_the_data():
    def model(params, x):
        return lax.scan(lambda x, layer: (jnp.tanh((x * layer["gain"]) @ layer["w"]), None), x, params)[0]

    arguments = on_npu(({"gain": normal(3, 16), "w": normal(3, 16, 16)}, normal(1, 16)))
    assert places(model, *arguments) == {"params['gain']": "constant", "params['w']": "constant", "x": "copied"}


def with_two_softmaxes(q, k, v, mask):
    return by_repeating(q, k, v, mask, lambda scores: 10 * jax.nn.softmax(scores))


def at_a_boolean(cache, rows, at, axis):
    return by_where(cache, rows, (at > 0).astype(jnp.int32), axis)


@pytest.mark.parametrize("near_miss", [{"attend": with_two_softmaxes}, {"write": at_a_boolean}])
def test_a_near_miss_is_still_right(near_miss):
    run(*decoder(**near_miss), [[0], [5]])


def test_a_position_for_each_feature():
    def step(w, cache, x, at):
        cache = [jnp.where(jnp.arange(8)[:, None] == at, x @ w[i], old) for i, old in enumerate(cache)]
        return jax.nn.softmax(jnp.where(jnp.arange(8) <= at[0], x @ w[2] @ cache[0].T, -1e30)) @ cache[1]

    check(step, normal(3, 8, 8), list(normal(2, 8, 8)), normal(1, 8), np.int32([6, 0, 1, 2, 5, 5, 7, 3]))


def test_the_host_writes_a_row_of_a_bf16_cache_without_converting_the_rest(monkeypatch):
    modules, compile_for_host = [], host.HostExecutable.__init__

    def spy(self, *arguments):
        compile_for_host(self, *arguments)
        modules.append(self._loaded.hlo_modules()[0].to_string())

    step, *arguments = decoder()
    arguments = on_npu(jax.tree.map(lambda x: x.astype(jnp.bfloat16), [*arguments, normal(BATCH, 1, WIDTH)]))
    monkeypatch.setattr(host.HostExecutable, "__init__", spy)
    jax.jit(step, donate_argnums=1)(*arguments, np.int32([[3], [3]]))
    (module,) = (text for text in modules if "custom-call" in text)
    assert "dynamic-update-slice" in module and f"f32[{BATCH},{POSITIONS},2,{FEATURES}]" not in module
