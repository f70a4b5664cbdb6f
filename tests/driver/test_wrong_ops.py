"""An op that the NPU computes wrongly moves to the host, with a warning that names it, and the rest stays."""

import re
import threading
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.device import worker
from jax_npu.runtime.guard import search
from support import assert_close, counting, normal, on_cpu, on_npu

pytestmark = pytest.mark.usefixtures("cache_folder")
WEIGHTS, X = [normal(32, 32, seed=seed, scale=0.25) for seed in range(5)], normal(8, 32)
RELU = jax.nn.relu


@pytest.fixture(autouse=True)
def compiles_without_a_worker(monkeypatch):
    """The stand-in's compiler cannot crash, and to start a process for each part would take most of the time."""
    from jax_npu.compiler.emit.openvino_import import ov

    def compile_blob(xml, blob, properties, *_, **__):
        blob.write_bytes(ov.Core().compile_model(xml, "NPU", properties).export_model().getvalue())

    monkeypatch.setattr(worker, "compile_blob", compile_blob)


def network(*activations):
    def model(weights, x):
        for w, activation in zip(weights, activations, strict=False):
            x = activation(x @ w)
        return x @ weights[-1]

    return model


def call(function, model, weights, x):
    with counting() as grown:
        actual = function(weights, x)
    assert_close(actual, on_cpu(model, weights, x))
    return grown


def moved(function, *args):
    """The ops that are on the host for a wrong result, and the share of the FLOPs that is on the device."""
    plan = jax_npu.explain(function, *args).to_dict()
    return Counter(op["op"] for op in plan["host_ops"] if "wrongly" in op["reason"]), plan["offloaded_flops_fraction"]


def ratio(y):
    return y / (1 + y * y)


def gated(y):
    return jnp.tanh(y) * jnp.cos(y)


# The fault, the activations, the name in the warning, and how often one op moves.
CASES = {
    "one tanh": ("Tanh", [RELU, RELU, jnp.tanh, RELU], "tanh", {"tanh": 1}),
    "a tanh in each layer": ("Tanh", [jnp.tanh] * 4, "tanh", {"tanh": 4}),
    "tanhs on several lines": (
        "Tanh",
        [lambda y: jnp.tanh(y), RELU, lambda y: jnp.tanh(y), jnp.tanh],
        "tanh",
        {"tanh": 3},
    ),
    "softmax": ("SoftMax", [RELU, jax.nn.softmax, RELU, RELU], "softmax", {"exponential": 1}),
    "divide": ("Divide", [RELU, ratio, RELU, ratio], "divide", {"divide": 2}),
    "a fusion": ("Multiply after Tanh", [ratio, gated, ratio, RELU], "multiply", {"multiply": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_wrong_op_moves(name, monkeypatch, caplog):
    fault, activations, says, expected = CASES[name]
    monkeypatch.setenv("STAND_IN_WRONG_OP", fault)
    model, weights = network(*activations), on_npu(WEIGHTS)
    function = jax.jit(model)
    counts = [call(function, model, weights, normal(8, 32, seed=seed)) for seed in range(3)]
    ops, share = moved(function, weights, X)
    assert share == 1 and ops.items() >= expected.items() and (name == "softmax" or ops == expected)
    assert [(grown["host_fallbacks"], grown["device_flops"]) for grown in counts] == [
        (1, 0),
        *[(0, 5 * 2 * 8 * 32 * 32)] * 2,
    ]
    (warning,) = caplog.messages
    assert re.search(
        rf"test_wrong_ops.py:\d+ moves to the host: the NPU computes {says} wrongly. Please report", warning
    )


def test_a_wrong_matmul_leaves_the_convolutions_on_the_device(monkeypatch, caplog):
    def model(weights, x):
        for kernel in weights[:2]:
            x = RELU(lax.conv(x, kernel, (1, 1), "SAME"))
        return x.mean((2, 3)) @ weights[2]

    monkeypatch.setenv("STAND_IN_WRONG_OP", "MatMul")
    weights = on_npu([*(normal(16, 16, 3, 3, seed=seed, scale=0.1) for seed in (0, 1)), normal(16, 16)])
    function, x = jax.jit(model), normal(2, 16, 8, 8)
    assert [call(function, model, weights, x)["host_fallbacks"] for _ in range(2)] == [1, 0]
    ops, share = moved(function, weights, x)
    assert ops == {"dot_general": 1} and share > 0.99 and "computes matmul wrongly" in caplog.text


def test_a_fault_that_later_data_shows_moves_its_op_for_all_weights(monkeypatch):
    monkeypatch.setenv("STAND_IN_WRONG_OP", "Tanh")
    monkeypatch.setenv("STAND_IN_WRONG_FROM", "0.9")
    model, weights = network(RELU, RELU, jnp.tanh, RELU), jax_npu.freeze(WEIGHTS)
    function = jax.jit(model)
    assert [call(function, model, weights, X * scale)["host_fallbacks"] for scale in (0.05, 2, 2, 0.05)] == [0, 1, 0, 0]
    others = jax_npu.freeze(WEIGHTS[::-1])
    assert not call(function, model, others, 2 * X)["host_fallbacks"]
    assert moved(function, weights, X) == moved(function, others, X) == ({"tanh": 1}, 1)


def test_a_later_run_finds_the_op_without_a_compile(monkeypatch):
    monkeypatch.setenv("STAND_IN_WRONG_OP", "Tanh")
    model, weights, compiles = network(RELU, RELU, jnp.tanh, RELU), on_npu(WEIGHTS), []
    for _ in range(2):
        jax.clear_caches()
        function = jax.jit(model)
        compiles.append(call(function, model, weights, X)["device_compiles"])
        assert moved(function, weights, X) == ({"tanh": 1}, 1)
    assert compiles[0] <= 7 and compiles[1] == 0


def test_the_whole_region_moves_if_the_budget_runs_out(monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_WRONG_OP", "Tanh")
    monkeypatch.setattr(search, "_MOST_COMPILES", 2)
    model, weights = network(RELU, RELU, jnp.tanh, RELU), on_npu(WEIGHTS)
    function = jax.jit(model)
    counts = [call(function, model, weights, X) for _ in range(4)]
    # The first of the two parts is the whole region, which the cache has.
    assert [(grown["device_compiles"], grown["host_fallbacks"]) for grown in counts] == [(2, 1), (0, 1), (0, 1), (0, 0)]
    assert moved(function, weights, X) == ({}, 0) and "differs from the host's" in caplog.text


def test_with_compiles_in_the_background_no_call_waits_for_the_search(monkeypatch):
    monkeypatch.setenv("STAND_IN_WRONG_OP", "Tanh")
    monkeypatch.setenv("JAX_NPU_BACKGROUND", "1")
    threads, compile_blob = set(), worker.compile_blob
    monkeypatch.setattr(
        worker, "compile_blob", lambda *args: threads.add(threading.current_thread()) or compile_blob(*args)
    )
    function, weights = jax.jit(model := network(RELU, jnp.tanh)), on_npu(WEIGHTS)
    for _ in range(5):
        grown = call(function, model, weights, X)
        jax_npu.wait_for_compiles()
    assert grown["device_flops"] and not grown["host_fallbacks"] and moved(function, weights, X) == ({"tanh": 1}, 1)
    assert threading.main_thread() not in threads
