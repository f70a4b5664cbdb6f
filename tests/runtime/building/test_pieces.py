"""A region whose layers repeat is compiled in pieces. These models are tiny, so a weight is made to cost more."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.compiler.plan import cost
from jax_npu.runtime.device import worker
from jax_npu.runtime.execution import binding, upgrades
from support import TOLERANCE, assert_close, counting, normal, on_cpu, on_npu

LAYERS, WIDTH, POSITIONS = 6, 32, 64


@pytest.fixture(autouse=True)
def compiled(monkeypatch, request):
    """The number of dense layers in each model that Intel's compiler gets. Beside an emulator, a function plays it."""
    seen, real = [], worker.compile_blob

    def compile_blob(xml, blob, properties, through_driver, *limits):
        seen.append(xml.read_text().count('type="MatMul"'))
        return real(xml, blob, properties, through_driver, *limits) if through_driver else ""

    if request.config.getoption("--device") != "npu" or request.node.get_closest_marker("emulator"):
        monkeypatch.setenv("JAX_NPU_COMPILER", "python")
    monkeypatch.setattr(worker, "compile_blob", compile_blob)
    monkeypatch.setattr(cost, "_SECONDS_A_WEIGHT", 0.01)
    monkeypatch.setattr(cost, "most_launches", lambda *_: math.inf)
    return seen


def weights(layers=LAYERS):
    def layer(seed):
        matrices = {name: normal(WIDTH, WIDTH, seed=8 * seed + i, scale=0.15) for i, name in enumerate("qkvoud")}
        return matrices | {"gain": 1 + normal(WIDTH, seed=seed, scale=0.2), "bias": normal(WIDTH, seed=99 + seed)}

    return [layer(seed) for seed in range(layers)]


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def mlp(w, x, activation=jax.nn.gelu):
    return x + activation((norm(x) * w["gain"]) @ w["u"] + w["bias"]) @ w["d"]


def stack(layers, x):
    for w in layers:
        x = mlp(w, x)
    return norm(x) @ layers[0]["q"]


def alternating(layers, x):
    for number, w in enumerate(layers):
        x = mlp(w, x, jnp.tanh if number % 2 else jax.nn.relu)
    return norm(x) @ layers[0]["q"]


def without_skips(layers, x):
    for w in layers:
        x = jnp.tanh(x @ w["u"] + w["bias"])
    return x @ layers[0]["q"]


def scanned_decoder(layers, cache, x, position):
    def layer(x, each):
        w, keys, values = each
        h = norm(x)
        keys = jax.lax.dynamic_update_slice(keys, h @ w["k"], (position, 0))
        values = jax.lax.dynamic_update_slice(values, h @ w["v"], (position, 0))
        scores = jnp.where(jnp.arange(POSITIONS) <= position, (h @ w["q"]) @ keys.T / 4, -1e9)
        return mlp(w, x + (jax.nn.softmax(scores) @ values) @ w["o"]), (keys, values)

    x, cache = jax.lax.scan(layer, x, (layers, *cache))
    return norm(x), cache


def call(function, *args):
    with counting() as grown:
        result = jax.block_until_ready(function(*args))
    assert grown["device_flops"] and not grown["host_fallbacks"]
    return result, grown


@pytest.mark.parametrize(
    ("model", "is_resident", "most_layers"),
    [(alternating, True, 7), (without_skips, False, 2)],
)
def test_each_kind_of_layer_is_compiled_once(compiled, monkeypatch, model, is_resident, most_layers):
    """The first layer may be a kind of its own, since it scales the residual stream."""
    if is_resident:
        monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    function, layers = jax.jit(model), jax_npu.freeze(weights())
    for seed in range(2):
        x = normal(4, WIDTH, seed=seed)
        result, grown = call(function, layers, on_npu(x))
        assert grown["region_calls"] >= LAYERS
        assert_close(result, on_cpu(model, weights(), x))
    assert sum(compiled) <= most_layers


def test_the_pieces_of_a_scan_read_their_layers_of_the_stacked_cache(compiled):
    layers = jax.tree.map(lambda *each: np.stack(each), *weights())
    function, frozen = jax.jit(scanned_decoder, donate_argnums=1), jax_npu.freeze(layers)
    wanted = normal(LAYERS, POSITIONS, WIDTH), normal(LAYERS, POSITIONS, WIDTH, seed=1)
    cache = on_npu(wanted)
    for position in (20, 21, 22):
        x = normal(1, WIDTH, seed=position)
        (result, cache), grown = call(function, frozen, cache, on_npu(x), position)
        expected, wanted = on_cpu(scanned_decoder, layers, wanted, x, position)
        assert grown["region_calls"] >= LAYERS
        assert_close((result, cache), (expected, wanted))
    assert sum(compiled) <= 12  # Of 36.


@pytest.mark.emulator
def test_pieces_round_as_the_whole_does(compiled, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    arguments = jax_npu.freeze(weights(), "int8"), on_npu(normal(4, WIDTH))
    in_pieces, grown = call(jax.jit(stack), *arguments)
    assert (grown["region_calls"], grown["host_checks"]) == (LAYERS + 1, 1)
    monkeypatch.setattr(cost, "LONG_COMPILE_SECONDS", math.inf)
    whole, grown = call(jax.jit(functools.partial(stack)), *arguments)
    assert (grown["region_calls"], grown["host_checks"]) == (1, 1)
    assert_close(in_pieces, whole, TOLERANCE)


def test_a_hot_function_gets_the_whole_and_the_next_start_begins_with_it(compiled, cache_folder, monkeypatch):
    monkeypatch.setattr(upgrades, "LAUNCHES_BEFORE_A_COMPILE", 3)
    x = normal(4, WIDTH)
    arguments, expected = (jax_npu.freeze(weights()), on_npu(x)), on_cpu(stack, weights(), x)

    def launches_of_a_start(calls):
        jax.clear_caches()
        compiled.clear()
        function, launches = jax.jit(stack), []
        for _ in range(calls):
            with counting() as grown:
                assert_close(function(*arguments), expected)
            assert grown["device_flops"] and not grown["host_fallbacks"]
            launches.append(grown["region_calls"])
            jax_npu.wait_for_compiles()
        return launches

    pieces, _ = launches_of_a_start(2)
    assert pieces >= LAYERS > sum(compiled)
    assert (launches_of_a_start(4), compiled) == ([pieces, pieces, pieces, 1], [2 * LAYERS + 1])
    assert (launches_of_a_start(1), compiled) == ([1], [])


@pytest.mark.emulator
@pytest.mark.parametrize(("name", "value"), [("_SECONDS_A_WEIGHT", 0), ("most_launches", lambda *_: 1)])
def test_a_short_compile_or_costly_launches_leave_the_region_whole(compiled, monkeypatch, name, value):
    monkeypatch.setattr(cost, name, value)
    _, grown = call(jax.jit(stack), jax_npu.freeze(weights()), on_npu(normal(4, WIDTH)))
    assert (grown["region_calls"], compiled) == (1, [2 * LAYERS + 1])


@pytest.mark.emulator
@pytest.mark.parametrize(("refused", "launches"), [(1, 1), (2 * LAYERS + 1, LAYERS + 1)])
def test_the_whole_and_the_pieces_stand_in_for_each_other(monkeypatch, refused, launches):
    def compile_blob(xml, *_):
        if xml.read_text().count('type="MatMul"') == refused:
            raise worker.CompilerError("no", worker.Outlook.CERTAIN)

    monkeypatch.setattr(worker, "compile_blob", compile_blob)
    monkeypatch.setattr(upgrades, "LAUNCHES_BEFORE_A_COMPILE", 1)
    function, layers, x = jax.jit(stack), jax_npu.freeze(weights()), normal(4, WIDTH)
    call(function, layers, on_npu(x))
    jax_npu.wait_for_compiles()
    result, grown = call(function, layers, on_npu(x))
    assert grown["region_calls"] == launches
    assert_close(result, on_cpu(stack, weights(), x))
