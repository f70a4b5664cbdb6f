"""A failure moves only the ops at fault, and one diagnosis finds them in every layer."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.guard import trial
from support import assert_close, counting, normal, on_cpu, on_npu

W, X = normal(16, 16, scale=0.25), normal(8, 16)


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")


def evicted(model, *args):
    """Counts the ops that one round of failures moves to the host, and checks the results afterwards."""
    function, placed, fallbacks = jax.jit(model), on_npu(args), []
    for _ in range(4):
        with counting() as grown:
            actual = function(*placed)
        fallbacks.append(bool(grown["host_fallbacks"]))
    assert fallbacks == [True] * 3 + [False] and grown["device_flops"]
    host_ops = jax_npu.explain(function, *placed).to_dict()["host_ops"]
    assert_close(actual, on_cpu(model, *args), 2e-2)
    return Counter(op["op"] for op in host_ops if "kept failing" in op["reason"])


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def stack(activation, is_scan=False):
    def layer(x, p):
        return x + activation(norm(x) @ p["up"], p["knob"]) @ p["down"], None

    def model(p, x):
        if is_scan:
            x = lax.scan(layer, x, p["layers"])[0]
        else:
            for number in range(len(p["layers"]["knob"])):
                x = layer(x, jax.tree.map(lambda leaf, number=number: leaf[number], p["layers"]))[0]
        return x @ p["head"]

    return model


def layers(knobs):
    up, down = (normal(len(knobs), 16, 16, seed=seed, scale=0.25) for seed in (1, 2))
    return {"layers": {"up": up, "down": down, "knob": np.float32(knobs)[:, None] * np.ones(16, np.float32)}, "head": W}


def overflows(y, sharpness):
    return jnp.log(2 + jnp.exp(sharpness * y)) / sharpness


def cancels(y, offset):
    return (jnp.sqrt(y * y + offset**2) - offset) * offset


@pytest.mark.parametrize(
    ("activation", "knobs", "is_scan", "expected"),
    [
        (overflows, [12, 1, 12], True, {"exponential": 2}),
        (cancels, [1, 100], False, {"sqrt": 1}),
    ],
)
def test_a_twin_moves_only_if_it_fails_too(activation, knobs, is_scan, expected):
    moved = evicted(stack(activation, is_scan), layers(knobs), X)
    assert {name: moved[name] for name in (*expected, "dot_general")} == expected | {"dot_general": 0}


def test_a_twin_that_overflows_is_found_beside_one_that_is_nan_even_in_f32():
    def activation(y, knob):
        inner = jnp.exp(jnp.abs(knob) * y) + jnp.sign(knob)
        return jnp.where(inner > 2, jnp.log(inner), np.log(2)) / 4

    assert evicted(stack(activation), layers([-1, 1, 12]), X)["log"] == 2


def test_twins_in_other_regions_move_in_the_same_round():
    model = stack(lambda y, knob: jnp.sort(overflows(y, knob) @ W))
    assert evicted(model, layers([12, 12]), X)["exponential"] == 2


def test_an_input_beyond_the_range_moves_only_its_own_readers():
    def model(p, x, gates):
        for gate in gates:
            x = jnp.tanh(x @ p["w"] + p["b"])
            x = x / (x * x + gate) * gate
        return x @ p["w"]

    gates = [np.full(X.shape, value, np.float32) for value in (1e6, 1, 1e6)]
    moved = evicted(model, {"w": W, "b": normal(16)}, X, gates)
    assert (moved["divide"], moved["dot_general"]) == (2, 0)


def test_a_harmless_mask_is_not_blamed(caplog):
    def model(p, x, keep):
        for scale in (0.1, 0.1, 12):
            x = jax.nn.softmax(jnp.where(keep, x @ p["w"] @ x.T, -1e9)) @ x
            x = jnp.log(1e3 + jnp.exp(scale * (x @ p["w"] + p["b"]))) / 8
        return x @ p["w"]

    moved = evicted(model, {"w": W, "b": normal(16)}, X, np.tri(8, dtype=bool))
    assert moved == {"exponential": 1, "add": 1, "log": 1}
    assert any("exponential at test_eviction.py" in message for message in caplog.messages)


def test_a_diagnosis_reads_resident_weights_of_four_bits():
    def model(stored, x):
        return overflows(x @ stored.astype(np.float32), 2) @ W

    stored = (W * 8).clip(-7, 7).astype(np.int8).astype(jnp.int4)
    moved = evicted(model, stored, X)
    assert (moved["exponential"], moved["dot_general"]) == (1, 0)


def test_a_deeper_model_costs_a_diagnosis_no_more_compiles_and_few_more_runs(monkeypatch, caplog):
    monkeypatch.setattr(trial, "_MOST_KEPT_BYTES", 0)  # As for a large model.
    compiles, runs, model_of, results = [], [], trial._model_of, trial.Trial.results
    monkeypatch.setattr(trial, "_model_of", lambda node: compiles.append(depth) or model_of(node))
    monkeypatch.setattr(trial.Trial, "results", lambda *args: runs.append(depth) or results(*args))
    for depth in (2, 6):
        jax.jit(stack(overflows))(*on_npu((layers([1, 12] + [1] * (depth - 2)), X)))
    assert compiles.count(6) == compiles.count(2) <= 8
    assert 0 < runs.count(6) < 2 * runs.count(2) <= 30
    assert ["exponential at" in message for message in caplog.messages] == [True] * 2


@pytest.mark.parametrize("saturate", [False, True])
def test_a_diagnosis_rounds_as_numpy_does_but_for_ties(saturate):
    x = np.float32([*np.geomspace(1e-9, 1e6, 999), 0, 65504, 65519, 65521, np.inf, np.nan]) * np.float32([[1], [-1]])
    with np.errstate(over="ignore"):
        expected = (x.clip(-65504, 65504) if saturate else x).astype(np.float16)
    assert np.isclose(trial._to_half(x, saturate), expected, 0, 0, equal_nan=True).mean() > 0.995
    np.testing.assert_allclose(trial._to_half(x, saturate), expected, rtol=2**-10)
