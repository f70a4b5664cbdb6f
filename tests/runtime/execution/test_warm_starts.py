"""A second start takes its bundle, and what has been checked of it, from the disk cache."""

import pickle
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu import cli
from jax_npu.compiler import tuning
from jax_npu.compiler.lowering import RULES
from jax_npu.compiler.plan.planner import Planner
from jax_npu.jax_bridge import host
from jax_npu.runtime.device import opening, worker
from jax_npu.runtime.execution import binding, store
from jax_npu.runtime.guard.checker import Checker
from jax_npu.runtime.storage import cache
from programs import PROGRAMS, batch, mixed, weights
from support import assert_close, counting, normal, on_cpu, on_npu, places, run_python


class Cost(NamedTuple):
    plans: int
    compiles: int
    checks: int


COLD, WARM = Cost(1, 1, 1), Cost(0, 0, 0)


def with_a_tail(params, x):
    return jax.nn.sigmoid(PROGRAMS["region"](params, x))


@pytest.fixture
def start(cache_folder, monkeypatch):
    """Calls a function on each batch as a new process would, with a user's checks. Returns what that cost."""
    plans, original = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: plans.append(1) or original(*args))
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")

    def call(params, *batches, program=mixed, place=on_npu, tolerance=2e-2, fallbacks=0):
        jax.clear_caches(), plans.clear()
        function, placed = jax.jit(program), place(params)
        with counting() as grown:
            for x in batches or [batch()]:
                assert_close(function(placed, x), on_cpu(program, params, x), tolerance)
        assert grown["host_fallbacks"] == fallbacks and (fallbacks or grown["device_flops"])
        return Cost(len(plans), grown["device_compiles"], grown["host_checks"])

    return call


@pytest.mark.parametrize("name", ["region", "mixed"])
def test_it_plans_and_checks_nothing(start, name):
    assert [start(weights(), program=PROGRAMS[name]) for _ in range(2)] == [COLD, WARM]


def test_a_training_step_plans_and_checks_nothing(start):
    gradient = jax.grad(lambda p, x: jnp.mean(PROGRAMS["region"](p, x) ** 2))
    first, second = (start(weights(), program=gradient) for _ in range(2))
    assert first.checks and second == WARM


def test_it_checks_what_a_later_call_would_and_remembers_that_too(start):
    larger = batch() * 4
    assert [start(weights(), x) for x in (batch(), larger, larger, batch())] == [COLD, Cost(0, 0, 1), WARM, WARM]


def test_a_failed_comparison_is_forgotten_with_all_that_passed(start, monkeypatch):
    start(weights())
    with monkeypatch.context() as failing:
        failing.setattr(Checker, "_accepts", lambda *_: False)
        assert start(weights(), batch() * 4, fallbacks=1).checks == 1
    assert start(weights()) == Cost(0, 0, 1)


def test_checks_are_forgotten_with_the_driver_the_compiler_the_tolerance_and_the_cache(start, monkeypatch):
    def another_driver():
        devices = {
            key: replace(x, facts=x.facts | {"NPU_DRIVER_VERSION": "2"}) for key, x in opening._opened.devices.items()
        }
        monkeypatch.setattr(opening._opened, "devices", devices)

    changes = [
        lambda: None,
        another_driver,
        lambda: monkeypatch.setattr(opening.ov, "get_version", lambda: "2099.1"),
        lambda: monkeypatch.setenv("JAX_NPU_TOLERANCE", "1%"),
        lambda: cli.main(["cache", "clear"]),
    ]
    for change in changes:
        change()
        assert [start(weights()).checks for _ in range(2)] == [1, 0]


def test_a_start_without_checks_spares_no_later_check(start, monkeypatch):
    with monkeypatch.context() as unchecked:
        unchecked.setenv("JAX_NPU_VERIFY", "off")
        assert start(weights()) == Cost(1, 1, 0)
    assert start(weights()) == Cost(1, 0, 1)


def test_any_order_of_shapes_is_warm(start):
    shapes = [normal(rows, 64) for rows in (4, 8, 16)]
    assert start(weights(), *shapes) == Cost(3, 3, 3)
    assert [start(weights(), *order) for order in (shapes[::-1], shapes[1:], shapes)] == [WARM] * 3


def test_explain_shows_the_bundle_that_the_call_would_take(start):
    start(weights(), normal(4, 64), normal(8, 64))
    jax.clear_caches()
    assert [places(mixed, on_npu(weights()), normal(rows, 64))["params['w']"] for rows in (8, 4)] == [
        "resident",
        "constant",
    ]


def test_an_argument_may_come_from_numpy_or_from_the_npu(start):
    assert [start(weights(), x) for x in (batch(), on_npu(batch()))] == [COLD, WARM]


def test_other_constants_get_another_plan_and_other_residents_do_not(start, monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    sets = weights(), weights() | {"w": weights()["w"][::-1] * 1.9}, weights() | {"b": -weights()["b"]}
    assert [start(params)[:2] for params in sets] == [(1, 1), (0, 0), (1, 1)]


def test_all_else_that_shapes_a_plan_is_in_its_key(start, monkeypatch):
    changes = [
        lambda: None,
        lambda: monkeypatch.setenv("JAX_NPU_MIN_REGION_FLOPS", "1"),
        lambda: monkeypatch.setenv("JAX_NPU_BIND", "frozen"),
        lambda: monkeypatch.setenv("JAX_NPU_PLATFORM", "3720"),
        lambda: monkeypatch.setenv("JAX_NPU_DEVICE", "emulator"),
        lambda: monkeypatch.setattr(store, "_release", lambda: "another release"),
    ]
    assert [change() or start(weights()).plans for change in changes] == [1] * len(changes)


def test_compressed_weights_are_checked_without_a_plan(start):
    def cost(compress, x):
        return start(weights(), x, place=lambda p: jax_npu.freeze(p, compress), tolerance=0.2)

    calls = (None, batch()), ("int8", batch()), ("int8", batch()), ("int8", batch() / 4)
    assert [cost(*call) for call in calls] == [COLD, COLD, WARM, Cost(0, 0, 1)]


def test_a_changed_rule_for_tiles_compiles_again(start, monkeypatch):
    start(weights())
    monkeypatch.setattr(store, "_release", lambda: "another release")
    monkeypatch.setattr(tuning, "_tiles_for", lambda *_, **__: 3)
    assert start(weights()) == COLD


def test_a_bundle_without_a_refused_op_holds_as_long_as_the_refusal(start, monkeypatch, caplog):
    def refuse_tanh(xml, *_):
        if "Tanh" in xml.read_text():
            raise worker.CompilerError("no Tanh", worker.Outlook.CERTAIN)

    monkeypatch.setenv("JAX_NPU_COMPILER", "python")
    monkeypatch.setattr(worker, "compile_blob", refuse_tanh)
    assert start(weights()).plans == 2 and start(weights()) == WARM
    assert "tanh at programs.py" in caplog.messages[-1] and "remembered" in caplog.messages[-1]
    monkeypatch.setenv("JAX_NPU_COMPILE_SECONDS", "6000")
    assert start(weights()).plans == 2


def test_a_plan_that_met_a_crash_is_not_kept(start, monkeypatch):
    with monkeypatch.context() as crashing:
        crashing.setenv("JAX_NPU_DEBUG", "0")
        crashing.setitem(RULES, "tanh", lambda *_: [][0])
        start(weights())
    assert start(weights()) == COLD


def test_a_new_blob_inherits_no_check(start, cache_folder):
    start(weights())
    next(cache_folder.glob(f"*{cache.BLOB}")).unlink()
    start(weights(), batch() * np.nan, fallbacks=1)
    assert start(weights()) == Cost(0, 0, 1)


def test_an_option_that_changes_after_the_compile_leaves_the_variant_alone(monkeypatch):
    function, params = jax.jit(lambda p, x: jnp.log(x @ abs(p["w"])) @ p["w"]), jax_npu.freeze(weights())
    function(params, abs(batch()))
    monkeypatch.delenv("JAX_NPU_MIN_REGION_FLOPS")
    monkeypatch.setenv("JAX_NPU_STRICT", "1")
    with counting() as grown:
        assert np.isnan(function(params, -abs(batch()))).all()
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 1)


def test_a_bundle_is_loaded_run_checked_and_fallen_back_from_without_the_planner(cache_folder):
    code = """
        import sys, jax, numpy as np, jax_npu
        w = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
        params, function = jax_npu.freeze(w, "int8"), jax.jit(lambda w, x: jax.numpy.sin(jax.numpy.tanh(x @ w) @ w))
        for scale in {scales}:
            np.testing.assert_allclose(function(params, w * scale), np.sin(np.tanh(w * scale @ w) @ w), atol=0.1)
        counts = [jax_npu.stats()[name] for name in ("region_calls", "host_checks", "host_fallbacks")]
        print(*counts, any("jax_npu.compiler." + name in sys.modules for name in ("plan.planner", "passes")))
    """
    starts = (run_python(code.format(scales=s), JAX_NPU_DEVICE="emulator-fp16") for s in ("[1]", "[1, 4, np.nan]"))
    assert [each.stdout or each.stderr for each in starts] == ["1 1 0 True\n", "2 1 1 False\n"]
    assert len(list(cache_folder.glob(f"*{cache.HOST_CODE}"))) == 1


@pytest.mark.parametrize(("suffix", "compiles"), [(cache.BLOB, 1), (cache.PLAN, 0), (cache.RECORD, 0)])
@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_an_entry_that_is_gone_or_damaged_is_made_again(start, cache_folder, suffix, compiles, spoil):
    start(weights())
    for path in cache_folder.glob(f"*{suffix}"):
        spoil(path)
    assert [start(weights()) for _ in range(2)] == [Cost(1, compiles, 1), WARM]


def test_a_foreign_bundle_costs_a_plan_and_runs_no_code(start, cache_folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    start(weights())
    (own,) = (path.stem for path in cache_folder.glob(f"*{cache.PLAN}"))
    start(weights(1))
    (other,) = (path.stem for path in cache_folder.glob(f"*{cache.PLAN}") if path.stem != own)
    for content in (pickle.dumps(Trap()), cache.read(other, cache.PLAN)):
        cache.write(own, content, cache.PLAN)
        assert start(weights()) == Cost(1, 0, 1)
    assert not (tmp_path / "sprung").exists()


def test_xla_compiles_the_host_program_again_only_for_another_machine_or_foreign_code(start, cache_folder, monkeypatch):
    written, write = [], cache.write
    monkeypatch.setattr(cache, "write", lambda *args: written.append(args[2:] == (cache.HOST_CODE,)) or write(*args))

    def spoil():
        for path in cache_folder.glob(f"*{cache.HOST_CODE}"):
            write(path.stem, b"no code of XLA's", cache.HOST_CODE)

    compiles = []
    for change in (tuple, tuple, spoil, lambda: monkeypatch.setattr(host, "machine", lambda _: "another"), tuple):
        change(), written.clear(), start(weights(), program=with_a_tail)
        compiles.append(sum(written))
    assert compiles == [1, 0, 1, 1, 0]


def test_the_command_clears_bundles_and_records_too(start, cache_folder):
    start(weights(), program=with_a_tail)
    assert {path.suffix for path in cache_folder.iterdir()} == {cache.BLOB, cache.PLAN, cache.HOST_CODE, cache.RECORD}
    assert cli.main(["cache", "clear"]) == 0 and not list(cache_folder.iterdir())
