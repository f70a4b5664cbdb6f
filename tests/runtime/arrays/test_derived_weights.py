"""Whatever the weights alone decide is computed once, and reaches the device as narrow as it was stored."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.compiler.ir.levels import LEVELS
from jax_npu.runtime.execution import binding
from support import assert_a_cache_hit_is_exact, assert_close, check, counting, normal, on_cpu, on_npu, places

K, N, GROUP = 64, 48, 32
X = normal(2, K)


def arrays(seed=0):
    random = np.random.default_rng(seed)
    return {
        "bytes": random.integers(-128, 128, (K, N // 2), np.int8),
        "unsigned": random.integers(0, 256, (K // 2, N), np.uint8),
        "words": random.integers(-(2**31), 2**31, (K // 8, N), np.int32),
        "codes": random.integers(0, 16, (K, N)).astype(jnp.uint4),
        "fp8": normal(K, N, seed=seed).astype(jnp.float8_e4m3fn),
        "fp4": normal(K, N, seed=seed, scale=2).astype(jnp.float4_e2m1fn),
        "floats": normal(K, N, seed=seed),
        "down": normal(K, 4, seed=seed),
        "up": normal(4, N, seed=seed),
        "scale": random.uniform(0.01, 0.02, (K // GROUP, N)).astype(np.float32),
        "zero": random.integers(-2, 3, (K // GROUP, N), np.int8),
        "group": np.arange(K, dtype=np.int32) // GROUP,
        "table": LEVELS["nf4"],
    }


def floats(x):
    return x.astype(jnp.float32)


def tiled(levels, scale):
    return (floats(levels).reshape(-1, GROUP, N) * scale[:, None]).reshape(K, N)


def by_index(p):
    halves = [((p["bytes"] >> shift) & 15 ^ 8) - 8 for shift in (0, 4)]
    levels = floats(jnp.stack(halves, -1).reshape(K, N))
    return (levels - jnp.take(p["zero"], p["group"], 0)) * jnp.take(p["scale"], p["group"], 0)


def from_words(p):
    levels = (p["words"][:, None] >> 4 * jnp.arange(8)[:, None] & 15).reshape(K, N)
    return p["scale"][p["group"]] * floats(levels - p["zero"][p["group"]])


def by_where(p):
    nibbles = jnp.concatenate([p["unsigned"] % 16, p["unsigned"] // 16]).astype(jnp.int8)
    return floats(jnp.where(nibbles > 7, nibbles - 16, nibbles)) * jnp.repeat(p["scale"], GROUP, 0)


def from_a_table(p):
    return tiled(
        jnp.concatenate([jnp.take(p["table"], x) for x in (p["unsigned"] >> 4, p["unsigned"] & 15)]), p["scale"]
    )


def merged(p):
    return p["floats"] + p["down"] @ p["up"]


# Each spelling, and the format in which platform 5010 gets it.
SPELLINGS = {
    "scales by an index": (by_index, "int4"),
    "eight to a word": (from_words, "int4"),
    "signed by a where": (by_where, "int4"),
    "signed by shifts": (
        lambda p: floats(jnp.hstack([p["bytes"] << 4 >> 4, p["bytes"] >> 4])) / p["scale"][0, 0],
        "int4",
    ),
    "five bits": (lambda p: floats(jnp.hstack([p["bytes"] & 31, p["bytes"] >> 4])) * p["scale"][0], "int8"),
    "bitcast": (lambda p: tiled(jax.lax.bitcast_convert_type(p["bytes"], jnp.int4), p["scale"]), "int4"),
    "a bias for each group": (lambda p: tiled(p["codes"], p["scale"]) - jnp.repeat(p["scale"], GROUP, 0) * 7, "int4"),
    "nf4": (from_a_table, "nf4"),
    "another table": (lambda p: (p["table"] ** 3)[p["codes"].astype(jnp.int32)], "f16"),
    "fp8": (lambda p: floats(p["fp8"]) * p["scale"][0], "fp8"),
    "fp4": (lambda p: floats(p["fp4"]) * p["scale"][0], "fp8"),
    "fp4 in groups": (lambda p: tiled(p["fp4"], p["scale"]), "f16"),
    "normalised": (lambda p: p["scale"][0] * p["floats"] / jnp.linalg.norm(p["floats"], axis=0), "f16"),
    "merged": (merged, "f16"),
}


def model(weight):
    return lambda p, x: x @ weight(p)


def format_of(function, *args):
    (region,) = jax_npu.explain(function, *args).to_dict()["regions"]
    return region["weight_format"]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_reaches_the_device_in_its_own_width(name, is_resident, monkeypatch, arranged_in_python):
    weight, expected = SPELLINGS[name]
    monkeypatch.setenv("JAX_NPU_PLATFORM", "5010")
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0 if is_resident else np.inf)
    assert format_of(model(weight), *on_npu((arrays(), X))) == expected
    check(model(weight), arrays(), X, host_ops=[])
    assert bool(arranged_in_python) == is_resident


@pytest.mark.parametrize(("name", "platform"), [("nf4", "3720"), ("fp8", "4000")])
def test_levels_that_a_platform_lacks_come_as_f16(name, platform, monkeypatch, large):
    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)
    assert format_of(model(SPELLINGS[name][0]), *on_npu((arrays(), X))) == "f16"


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda w: w[GROUP:, 8:], "int4"),
        (lambda w: w[16:], "int4"),
        (lambda w: w[8:40], "f16"),
        (lambda w: w.T, "f16"),
        (lambda w: w.reshape(-1)[24 : 24 + 32 * N].reshape(32, N), "f16"),
    ],
)
def test_a_view_keeps_its_levels_only_if_it_sums_whole_runs_of_one_scale(view, expected, large):
    function = model(lambda p: view(by_index(p)))
    x = normal(2, view(np.zeros((K, N))).shape[0])
    assert format_of(function, *on_npu((arrays(), x))) == expected
    check(function, arrays(), x, host_ops=[])


@pytest.mark.parametrize(
    ("weight", "change"),
    [(by_index, {"group": np.arange(K, dtype=np.int32) % 2}), (from_a_table, {"table": normal(16)})],
)
def test_what_was_proved_of_some_weights_serves_no_others(weight, change, large, cache_folder):
    function = jax.jit(model(weight))
    for params, expected in [(arrays(), True), (arrays(1), True), (arrays(2) | change, False)]:
        placed = on_npu((params, X))
        assert (format_of(function, *placed) != "f16") == expected
        with counting() as grown:
            actual = jax.block_until_ready(function(*placed))
        assert grown["device_flops"] and not grown["host_fallbacks"]
        assert_close(actual, on_cpu(model(weight), params, X))
    jax.clear_caches()
    check(model(weight), arrays(3) | change, X, host_ops=[])


def test_keys_that_are_sent_anew_in_each_call_stop_compiling(large, monkeypatch):
    monkeypatch.setattr(binding, "_MOST_SETS_OF_CONSTANTS", 1)
    function = jax.jit(model(by_index))
    for seed in range(3):
        with counting() as grown:
            assert_close(function(*on_npu((arrays(seed), X))), on_cpu(model(by_index), arrays(seed), X))
    assert grown["device_flops"] and not grown["device_compiles"]


PARTS = {
    "bytes less a wide zero": (lambda q, z, s: (q - z[0]) * s[0], "codes zero scale"),
    "words less a wide zero": (
        lambda q, z, s: (
            ((q[:, None] >> 4 * jnp.arange(8)[:, None] & 15).reshape(2, -1, N) - z[:, None]) * s[:, None]
        ).reshape(K, N),
        "words zero scale",
    ),
    "a table": (lambda q, t: t[q], "codes table"),
}


@pytest.mark.parametrize("passed", ["in a tree", "frozen", "apart"])
@pytest.mark.parametrize("name", PARTS)
def test_all_that_makes_a_quantised_weight_is_part_of_it(name, passed, large):
    weight, names = PARTS[name]
    is_apart = passed == "apart"
    function = jax.jit(lambda x, *p: x @ weight(*(p if is_apart else p[0])))
    for seed in range(2):
        stored = arrays(seed)
        stored |= {"codes": stored["codes"].astype(np.uint8), "zero": stored["zero"].astype(np.int32)}
        parts = [stored[each] for each in names.split()]
        placed = (jax_npu.freeze if passed == "frozen" else on_npu)(parts if is_apart else [parts])
        function(X, *placed)
        with counting() as grown:
            actual = jax.block_until_ready(function(X, *placed))
        assert grown["device_flops"] and grown["bytes_copied"] <= 4 * 2 * (K + N)
        assert_close(actual, on_cpu(lambda x, p: x @ weight(*p), X, parts))


def test_a_position_stays_data_although_it_also_shifts_a_weight():
    def function(p, at, x):
        return x[at] @ ((p["codes"] - p["zero"] + at) * p["scale"])

    codes = np.arange(K * N).astype(np.uint8).reshape(K, N)
    args = {"codes": codes, "scale": normal(N), "zero": np.arange(N, dtype=np.int32)}, np.int32(1), normal(2, 2, K)
    assert places(function, *on_npu(args))["at"] == "copied"
    assert_close(jax.jit(function)(*on_npu(args)), on_cpu(function, *args))


def test_a_cached_bundle_derives_its_weights(large, cache_folder):
    actual = assert_a_cache_hit_is_exact(model(by_index), *on_npu((arrays(), X)))
    assert_close(actual, on_cpu(model(by_index), arrays(), X))


def test_a_loop_and_another_shape_share_one_derivation(large, arranged_in_python):
    def generate(p, x):
        def step(state):
            return state[0] + 1, jnp.tile(jnp.tanh(state[1] @ by_index(p))[:, :32], 2)

        return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    params, function = on_npu(arrays()), jax.jit(generate)
    jax.jit(model(by_index))(params, X)
    function(params, X[:1])
    with counting() as grown:
        actual = jax.block_until_ready(function(params, X[:1]))
    assert [copy.derivation.part for copy in arranged_in_python] == ["levels", "scale", "offset"]
    assert grown["region_calls"] == 3 and grown["bytes_copied"] < K * N // 2
    assert not {"and", "gather"} & {op["op"] for op in jax_npu.explain(function, params, X[:1]).to_dict()["host_ops"]}
    assert_close(actual, on_cpu(generate, arrays(), X[:1]))


@pytest.mark.parametrize("name", ["floats", "up"])
def test_a_copy_follows_each_of_its_arrays(name, large):
    function, params = jax.jit(model(merged)), on_npu(arrays())
    function(on_npu(arrays(9)), X)
    gc.collect()
    before = jax_npu.stats()["device_bytes"]
    for seed in range(6):
        params[name] = on_npu(arrays(seed)[name])
        assert_close(function(params, X), on_cpu(model(merged), jax.device_get(params), X))
    held = jax_npu.stats()["device_bytes"]
    assert held - before < 2 * 4 * K * N
    del params[name]
    assert held - jax_npu.stats()["device_bytes"] >= 2 * K * N


def test_a_training_step_computes_a_merged_matrix_on_the_device(large, arranged_in_python):
    jax.jit(jax.grad(lambda p, x: jnp.tanh(x @ merged(p)).sum(), 1))(on_npu(arrays()), X)
    assert arranged_in_python and not any(copy.derivation for copy in arranged_in_python)


def test_fp8_whose_scale_follows_the_dot_stays_fp8(large, monkeypatch):
    def function(p, x):
        return x @ floats(p["fp8"]) * p["scale"][0]

    monkeypatch.setenv("JAX_NPU_PLATFORM", "5010")
    assert format_of(function, *on_npu((arrays(), X))) == "fp8"
    check(function, arrays(), X)


def test_packed_experts_stay_packed(large):
    def experts(p, x, chosen):
        stack = jax.vmap(by_where)(p)
        return jnp.einsum("td,tkdf->tkf", x, stack[chosen])

    params = jax.tree.map(lambda *leaves: np.stack(leaves), *map(arrays, range(8)))
    args = params, X[:1], np.array([[5, 2]], np.int32)
    assert format_of(experts, *on_npu(args)) == "int4"
    assert_close(jax.jit(experts)(*on_npu(args)), on_cpu(experts, *args))


def test_a_check_and_a_fallback_read_derived_weights(large, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, params = jax.jit(model(from_a_table)), arrays()
    with counting() as grown:
        assert_close(function(*on_npu((params, X))), on_cpu(model(from_a_table), params, X), 2e-3)
    assert grown["host_checks"] and not grown["host_fallbacks"]
    params["scale"] *= 1e7
    with counting() as grown:
        assert_close(function(*on_npu((params, X))), on_cpu(model(from_a_table), params, X))
    assert grown["host_fallbacks"]
