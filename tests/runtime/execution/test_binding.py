"""Which arguments become constants, which are resident, and which are copied in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.execution import binding
from jax_npu.runtime.execution.pending import PendingVariant
from support import assert_close, counting, into_a_dot, normal, on_cpu, on_npu, places

X = normal(4, 64)


def model(params, x):
    return into_a_dot(jnp.tanh(x @ params["w"] + params["b"]))


def weights(seed=0):
    return {"w": normal(64, 64, seed=seed, scale=0.1), "b": normal(64, seed=seed)}


def two_layers(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def squared(params, batch):
    return jnp.mean((two_layers(params, batch["x"]) - batch["y"]) ** 2)


LAYERS = {"a": normal(64, 32, scale=0.1), "b": normal(32, 8, scale=0.1)}
BATCH = {"x": normal(512, 64), "y": normal(512, 8)}
ROLES = {
    "a batch that is larger than the model": (squared, (LAYERS, BATCH), "constant constant copied host"),
    "the batch first": (lambda b, p: squared(p, b), (BATCH, LAYERS), "copied host constant constant"),
    "a gradient, whose dots apply the batch to activations": (jax.grad(squared), (LAYERS, BATCH), "copied " * 4),
    "weights on the left": (lambda p, x: p["b"].T @ jnp.tanh(p["a"].T @ x.T), (LAYERS, X), "constant constant copied"),
    "a batch of one layer": (lambda w, b: (b["x"] @ w)[:, :8] * b["y"], (LAYERS["a"], BATCH), "resident copied host"),
    "lone arrays": (lambda a, b, x: jnp.tanh(x @ a) @ b, (*LAYERS.values(), X), "resident resident copied"),
    "one tree of weights and data": (
        lambda t, gain: into_a_dot(two_layers(t, t["x"]) * gain),
        (LAYERS | {"x": X}, np.float32(2)),
        "resident resident copied copied",
    ),
    "a graph's edges": (
        lambda p, g: g["edges"] @ jnp.tanh(g["x"] @ p["a"]) @ p["b"],
        (LAYERS, {"edges": normal(4, 4), "x": X}),
        "constant constant resident copied",
    ),
    "keys and values": (
        lambda w, memory, x: jax.nn.softmax((x @ w).reshape(4, 1, 32) @ memory[0].mT) @ memory[1],
        (LAYERS["a"], (normal(4, 8, 32), normal(4, 8, 32, seed=1)), X),
        "resident resident resident copied",
    ),
    "an adapter that is merged": (
        lambda p, x: x @ (p["w"] + p["down"] @ p["up"]),
        ({"down": normal(64, 2), "up": normal(2, 64), "w": normal(64, 64)}, X),
        "constant constant constant copied",
    ),
    "a running mean among the weights": (
        lambda p, x: (y := two_layers(p, x), 0.9 * p["mean"] + y.mean(0)),
        (LAYERS | {"mean": normal(8)}, X),
        "constant constant host copied",
    ),
    "edges that come after the first layer": (
        lambda p, x, g: into_a_dot(g["edges"] @ two_layers(p, x) * g["mask"]),
        (LAYERS, X, {"edges": normal(4, 4), "mask": normal(4, 8)}),
        "constant constant copied resident copied",
    ),
    "targets beside token ids": (
        lambda p, b: jnp.tanh(p["a"][b["ids"]] @ p["b"]) @ b["targets"].T,
        (LAYERS, {"ids": np.arange(4), "targets": normal(16, 8)}),
        "host constant host resident",
    ),
    "one layer between two trees": (
        lambda p, b: p["a"].T @ b["x"].T + p["b"][:, :1] * b["y"].sum(),
        (LAYERS, BATCH),
        "copied host resident host",
    ),
    "an ensemble": (
        jax.vmap(two_layers, (0, None)),
        (jax.tree.map(lambda w: np.stack([w, -w]), LAYERS), X),
        "constant constant copied",
    ),
    "learned queries": (
        lambda p, x: jax.nn.softmax(p["q"] @ p["a"].T @ x.T) @ x @ p["a"] @ p["b"],
        (LAYERS | {"q": normal(2, 32)}, X),
        "constant constant constant copied",
    ),
    "statistics in a tree of their own": (
        lambda p, s, x: into_a_dot((two_layers(p, x) - s["mean"]) * lax.rsqrt(s["var"] + 1e-5)),
        (LAYERS, {"mean": normal(8), "var": 1 + normal(8) ** 2}, X),
        "constant constant constant constant copied",
    ),
    "nothing but data in the dot": (
        lambda w, b: (b["x"].T @ b["y"]).sum() + w,
        (np.float32(1), BATCH),
        "host copied resident",
    ),
}


@pytest.mark.parametrize("name", ROLES)
def test_only_a_models_weights_are_compiled_in(name):
    function, args, expected = ROLES[name]
    assert list(places(function, *on_npu(args)).values()) == expected.split()
    with counting() as grown:
        actual = jax.jit(function)(*on_npu(args))
    assert grown["device_flops"]
    assert_close(actual, on_cpu(function, *args))


def test_weights_are_compiled_once():
    params, function = on_npu(weights()), jax.jit(model)
    with counting() as grown:
        for seed in range(8):
            x = normal(4, 64, seed=seed)
            assert_close(function(params, x), on_cpu(model, weights(), x))
    assert (grown["device_compiles"], grown["region_calls"]) == (1, 8)


def test_a_wrapper_does_not_hide_the_weights():
    assert list(places(lambda *a: model(*a), on_npu(weights()), X).values()) == ["constant", "constant", "copied"]


def test_closed_over_weights_are_constants():
    params = on_npu(weights())
    (region,) = jax_npu.explain(lambda x: model(params, x), X).to_dict()["regions"]
    assert region["input_bytes"] == X.nbytes
    assert_close(jax.jit(lambda x: model(params, x))(on_npu(X)), on_cpu(model, weights(), X))


def test_six_sets_of_weights_take_turns_on_the_device(cost_model):
    def layer(params, x):
        return jnp.tanh(x @ params["w"] + params["b"])

    plain = [{"w": normal(1024, 2048, seed=seed, scale=0.03), "b": normal(2048, seed=seed)} for seed in range(6)]
    sets, function, x = on_npu(plain), jax.jit(layer), normal(1, 1024)
    with counting() as first:
        for params in sets:
            function(params, x)
    with counting() as later:
        actual = [function(params, x) for params in sets]
    assert (first["device_compiles"], later["device_compiles"], later["region_calls"]) == (2, 0, 6)
    assert later["bytes_copied"] <= 6 * 4 * (1024 + 2048)
    assert_close(actual, [on_cpu(layer, params, x) for params in plain])
    assert [places(function, params, x)["params['w']"] for params in sets[:2]] == ["constant", "resident"]


@pytest.mark.parametrize("place", [on_npu, jax_npu.freeze])
def test_new_weights_always_give_new_results(place):
    function = jax.jit(model)
    with counting() as grown:
        for seed in range(8):  # Each is freed before the next is made, which may so get its address.
            assert_close(function(place(weights(seed)), X), on_cpu(model, weights(seed), X))
    assert (grown["region_calls"], grown["device_compiles"]) == (8, 2)


def test_replacing_one_leaf_after_another_costs_one_compile_in_all():
    function, plain = jax.jit(model), weights()
    params = on_npu(plain)
    with counting() as grown:
        for seed, name in enumerate("bwbw"):
            plain[name] = weights(seed)[name]
            params[name] = (jax_npu.freeze if seed == 3 else on_npu)(plain[name])
            assert_close(function(params, X), on_cpu(model, plain, X))
    assert grown["device_compiles"] == 2


def test_a_second_program_shares_matrices_and_keeps_kernels_constant():
    def network(params, x):
        return into_a_dot(lax.conv(x, params["kernel"], (1, 1), "SAME").mean((2, 3)) @ params["head"] + params["bias"])

    params = on_npu({"bias": normal(8), "head": normal(16, 8), "kernel": normal(16, 3, 3, 3)})
    jax.jit(network)(params, normal(1, 3, 8, 8))
    assert list(places(network, params, normal(1, 3, 8, 8)).values()) == ["constant"] * 3 + ["copied"]
    assert list(places(network, params, normal(2, 3, 8, 8)).values()) == ["constant", "resident", "constant", "copied"]


def test_a_large_models_matrices_are_resident_from_the_first_call(monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 1000)
    assert list(places(model, on_npu(weights()), X).values()) == ["constant", "resident", "copied"]
    # A matrix that the program computes from its weights has a device copy too.
    normalised = places(lambda p, x: model(p | {"w": p["w"] / jnp.linalg.norm(p["w"])}, x), on_npu(weights()), X)
    assert normalised["p['w']"] == "resident"


def test_bind_frozen_compiles_in_only_what_is_frozen(monkeypatch):
    monkeypatch.setenv("JAX_NPU_BIND", " Frozen ")
    assert list(places(model, on_npu(weights()), X).values()) == ["resident", "resident", "copied"]
    assert list(places(model, jax_npu.freeze(weights()), X).values()) == ["constant", "constant", "copied"]


def test_freeze_returns_ordinary_arrays_and_leaves_the_rest(npu):
    original = on_npu(X)
    frozen = jax_npu.freeze({"x": original, "name": "layer", "size": 3, "key": jax.random.key(0)})
    assert (frozen["name"], frozen["size"], frozen["x"].devices()) == ("layer", 3, {npu})
    assert_close(frozen["x"] + 1, X + 1)
    assert places(lambda a, b: a @ b.T, original, X)["a"] == "copied"
    with pytest.raises(TypeError, match="outside jax"):
        jax.jit(jax_npu.freeze)(X)


def test_freezing_the_same_weights_again_gets_no_warning(caplog):
    function = jax.jit(model)
    for _ in range(5):
        function(jax_npu.freeze(weights()), X)
    assert not caplog.messages


def test_numpy_weights_get_one_warning_and_stop_compiling(npu, caplog):
    params, function = weights(), jax.jit(model)
    with counting() as grown:
        for _ in range(6):
            assert_close(function(params, on_npu(X)), on_cpu(model, params, X))
    assert grown["device_compiles"] == 2
    (warning,) = caplog.messages
    assert "`params`" in warning and "jax.device_put" in warning and "freeze" in warning
    params["w"][:] = 0
    assert_close(function(params, on_npu(X)), on_cpu(model, params, X))


def test_frozen_weights_on_the_left_leave_the_data_as_an_input():
    assert list(places(lambda w, x: w @ x, jax_npu.freeze(normal(8, 4)), X).values()) == ["constant", "copied"]


def test_a_bad_checkpoint_costs_the_others_nothing(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function = jax.jit(lambda a, b, x: jnp.tanh(x @ a) @ b)

    def on_the_device(weights, calls):
        for _ in range(calls):
            with counting() as grown:
                assert_close(function(*weights, X), on_cpu(function, *weights, X), 2e-2)
        assert not grown["host_fallbacks"]
        return grown["device_flops"]

    good, bad = on_npu([(LAYERS["a"], LAYERS["b"]), (LAYERS["a"] * 1e6, LAYERS["b"])])
    whole = on_the_device(good, 1)
    assert on_the_device(bad, 20) < whole
    assert on_the_device(good, 1) == whole > on_the_device(bad, 1)


def test_a_fault_of_the_program_ends_although_its_weights_keep_changing(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function = jax.jit(lambda w, x: jnp.exp(x @ w + 20))
    for seed in range(8):
        with counting() as grown:
            function(on_npu(normal(64, 8, seed=seed, scale=0.1)), X)
    assert grown["device_flops"] and not grown["device_compiles"]


def norm(x, gain=1):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def residual_blocks(layers, x):
    for up, down in layers:
        x = x + jax.nn.relu(norm(x) @ up) @ down
    return norm(x) @ layers[0][0]


def checkpoint(up, down, seed=0):
    return on_npu(
        [(normal(64, 64, seed=seed + n, scale=up), normal(64, 64, seed=seed + n + 9, scale=down)) for n in (0, 1)]
    )


ORDINARY, LARGE, TINY = (0.12, 0.03), (16, 160), (60, 1e-4)


@pytest.fixture
def serve(monkeypatch):
    """Calls a function in f16, with all weights resident. Gives how many new variants and compiles each call took."""
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    monkeypatch.setenv("JAX_NPU_BIND", "frozen")
    builds, cached = [], PendingVariant.cached
    monkeypatch.setattr(PendingVariant, "cached", lambda *args: builds.append(1) or cached(*args))

    def call(function, *args):
        builds.clear()
        with counting() as grown:
            actual = function(*args)
        assert grown["device_flops"] and not grown["host_fallbacks"]
        assert_close(actual, on_cpu(function, *args), 2e-2)
        return len(builds), grown["device_compiles"]

    return call


def test_weights_of_other_magnitudes_get_their_own_plan_once(serve):
    function = jax.jit(residual_blocks)
    costs = [serve(function, checkpoint(*scales, seed), X) for seed, scales in enumerate([LARGE, TINY, ORDINARY] * 2)]
    assert costs == [(1, 1)] * 2 + [(0, 0)] * 4


def test_a_cached_plan_serves_only_its_own_magnitudes(serve, cache_folder):
    serve(jax.jit(residual_blocks), checkpoint(*ORDINARY), X)
    jax.clear_caches()
    function = jax.jit(residual_blocks)
    assert [serve(function, checkpoint(*scales), X) for scales in (ORDINARY, LARGE)] == [(1, 0), (1, 1)]


def test_similar_weights_on_both_sides_of_a_threshold_share_a_plan(serve):
    function = jax.jit(residual_blocks)  # A sum is scaled down from a typical weight of 1/16, or a scale of 0.078.
    assert [serve(function, checkpoint(0.12, down), X) for down in (0.07, 0.1, 0.05)] == [(1, 1), (0, 0), (0, 0)]


def test_a_scale_stays_in_the_weights_only_while_f16_holds_the_product(serve):
    function = jax.jit(lambda p, x: jnp.tanh(x @ p["a"] * 1e-3) @ p["b"])
    for factor in (1e5, 1e3, 0.3):  # The first needs the fold, and the last would lose its digits in it.
        serve(function, on_npu(LAYERS | {"a": LAYERS["a"] * factor}), X * (20 if factor < 1e4 else 1))


def test_a_new_plan_with_the_same_model_is_not_compiled_again(serve):
    function = jax.jit(lambda p, x: norm(x + norm(x @ p["w"], p["b"])) @ p["w"])
    sets = [on_npu({"w": normal(64, 64, scale=0.03), "b": np.full(64, gain, np.float32)}) for gain in (1, 20, 1.2e4)]
    assert [serve(function, params, X) for params in sets * 2] == [(1, 1), (1, 0), (1, 1)] + [(0, 0)] * 3


def test_an_adapter_that_grows_from_zeros_needs_no_new_plan(serve):
    function = jax.jit(lambda p, x: norm(x @ p["w"] + 2 * (x @ p["down"] @ p["up"]) + p["b"]) @ p["w"])
    fixed = on_npu({"w": normal(64, 64, scale=0.03), "down": normal(64, 4, scale=0.1)})
    steps = [fixed | on_npu({"up": normal(4, 64) * size, "b": normal(64) * size}) for size in (0, 1e-3, 1e-2, 0.1)]
    assert [serve(function, params, X) for params in steps] == [(1, 1)] + [(0, 0)] * 3


def test_a_mask_among_the_weights_gets_a_plan_that_brings_it_into_range(serve):
    function = jax.jit(lambda p, x: jax.nn.softmax(x @ p["w"] + p["b"]) @ p["w"])
    for fill in (0, -1e9):
        serve(function, on_npu(weights() | {"b": np.resize(np.float32([0, fill]), 64)}), X)


def test_similar_weights_that_keep_failing_get_their_own_plan_before_an_op_moves(serve):
    def sums(p, x):
        return norm(x @ p["a"] + x @ p["b"]) @ p["a"]

    function, x = jax.jit(sums), np.full((4, 64), 8000, np.float32)
    under, over = (on_npu(dict.fromkeys("ab", np.full((64, 64), value, np.float32))) for value in (0.05, 0.09))
    serve(function, under, x)
    with counting() as grown:
        for _ in range(3):
            function(over, x)
    assert grown["host_fallbacks"] == 3
    assert serve(function, over, x) == (1, 1)
    assert not any("kept failing" in op["reason"] for op in jax_npu.explain(function, over, x).to_dict()["host_ops"])
