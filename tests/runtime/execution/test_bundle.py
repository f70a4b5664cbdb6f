"""A warm start takes its plan from the disk cache."""

import jax
import numpy as np
import pytest

import jax_npu
from jax_npu import cli
from jax_npu.compiler.plan.planner import Planner
from jax_npu.runtime.execution import binding, bundle
from programs import PROGRAMS, batch, weights
from support import assert_close, counting, on_cpu, on_npu


@pytest.fixture
def start(cache_folder, monkeypatch):
    """Calls a function as a new process would. Returns how many plans and compiles that took."""
    plans, original = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: plans.append(1) or original(*args))
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")

    def call(params, x=None, name="mixed", place=on_npu, tolerance=2e-2):
        x = batch() if x is None else x
        jax.clear_caches(), plans.clear()
        with counting() as grown:
            actual = jax.jit(PROGRAMS[name])(place(params), x)
        assert_close(actual, on_cpu(PROGRAMS[name], params, x), tolerance)
        return len(plans), grown["device_compiles"]

    return call


@pytest.mark.parametrize("name", ["region", "mixed"])
def test_it_plans_nothing(start, name):
    assert [start(weights(), name=name) for _ in range(2)] == [(1, 1), (0, 0)]


def test_other_constants_get_another_plan_and_other_residents_do_not(start, monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    sets = weights(), weights() | {"w": weights()["w"][::-1]}, weights() | {"b": -weights()["b"]}
    assert [start(params) for params in sets] == [(1, 1), (0, 0), (1, 1)]


def test_all_else_that_shapes_a_plan_is_in_its_key(start, monkeypatch):
    changes = [
        lambda: None,
        lambda: monkeypatch.setenv("JAX_NPU_MIN_REGION_FLOPS", "1"),
        lambda: monkeypatch.setenv("JAX_NPU_BIND", "frozen"),
        lambda: monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16"),
        lambda: monkeypatch.setattr(bundle, "_source_digest", lambda: "another release"),
    ]
    assert [change() or start(weights())[0] for change in changes] == [1] * len(changes)
    assert [
        start(weights(), place=lambda p, c=c: jax_npu.freeze(p, c), tolerance=0.1)[0] for c in (None, "int8", "int8")
    ] == [1, 1, 0]


def test_a_call_that_must_fall_back_plans_then(start, caplog):
    assert [start(weights(), x) for x in (batch(), batch() * np.nan)] == [(1, 1), (1, 0)]
    assert "NaN" in caplog.text


@pytest.mark.parametrize(("suffix", "compiles"), [("jaxnpu", 1), ("jaxplan", 0)])
@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_an_entry_that_is_gone_or_damaged_is_made_again(start, cache_folder, suffix, compiles, spoil):
    counts = []
    for _ in range(3):
        counts.append(start(weights()))
        if len(counts) == 1:
            spoil(next(cache_folder.glob(f"*.{suffix}")))
    assert counts == [(1, 1), (1, compiles), (0, 0)]


def test_the_command_clears_plans_too(start, cache_folder):
    start(weights())
    assert sorted(path.suffix for path in cache_folder.iterdir()) == [".jaxnpu", ".jaxplan"]
    assert cli.main(["cache", "clear"]) == 0 and not list(cache_folder.iterdir())
