"""With JAX_NPU_BACKGROUND, the host answers until the regions are ready."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.building.builder import Builder
from jax_npu.runtime.device import worker
from programs import PROGRAMS, batch, mixed, region, weights
from support import assert_close, counting, normal, on_cpu, on_npu, places, run_python
from takeover import Takeover


class Compiler:
    """Plays Intel's compiler. It takes until `finish` is called."""

    def __init__(self):
        self.has_started, self.may_finish, self.models, self.error = threading.Event(), threading.Event(), 0, None

    def __call__(self, *_):
        self.models += 1
        self.has_started.set()
        assert self.may_finish.wait(60)
        if self.error:
            raise self.error

    def finish(self):
        self.may_finish.set()
        jax_npu.wait_for_compiles()


@pytest.fixture
def compiler(monkeypatch):
    for name, value in {"BACKGROUND": "1", "COMPILER": "python", "DEVICE": "emulator-fp16"}.items():
        monkeypatch.setenv(f"JAX_NPU_{name}", value)
    monkeypatch.setattr(worker, "compile_blob", played := Compiler())
    yield played
    played.finish()


def launches(function, program, params, x=None):
    """Calls the function, checks the answer, and says how many launches and checks it made."""
    x = batch() if x is None else x
    with counting() as grown:
        assert_close(function(params, x), on_cpu(program, params, x), 2e-2)
    assert not grown["host_fallbacks"]
    return grown["region_calls"], grown["host_checks"]


@pytest.mark.parametrize("name", ["region", "mixed"])
def test_the_host_answers_and_then_the_device_takes_over(name, compiler, caplog, monkeypatch):
    monkeypatch.setenv("JAX_NPU_STRICT", "1")
    function, params = jax.jit(program := PROGRAMS[name]), on_npu(weights())
    with jax_npu.profile() as profile:
        assert [launches(function, program, params) for _ in range(3)] == [(0, 0)] * 3
        assert "compiling in the background" in profile.to_dict()["summary"]
        assert places(function, params, batch())["params['w']"] == "constant"
        compiler.finish()
        assert [launches(function, program, params) for _ in range(2)] == [(1, 1), (1, 0)]
    row = profile.to_dict()["functions"][0]
    assert (row["calls"], row["calls_while_compiling"], compiler.models) == (5, 3, 1)
    assert row["offloaded_flops_fraction"] == 2 / 5 and row["background_seconds"] > 0
    assert [len(profile.report(row["name"], number).to_dict()["regions"]) for number in (0, 1)] == [1, 0]
    assert "3 calls came while it compiled" in str(profile) and not caplog.messages


def test_a_warm_start_launches_at_once(compiler, cache_folder):
    launches(jax.jit(mixed), mixed, params := on_npu(weights()))
    compiler.finish()
    jax.clear_caches()
    assert launches(jax.jit(mixed), mixed, params) == (1, 1) and compiler.models == 1


def test_compiles_run_one_at_a_time_and_not_for_weights_that_are_gone(compiler):
    function, params = jax.jit(region), on_npu(weights())
    launches(function, region, params)
    assert compiler.has_started.wait(60)
    launches(function, region, params, normal(8, 64))
    launches(function, region, dropped := on_npu(weights(1)), normal(2, 64))
    jax.tree.map(lambda leaf: leaf.delete(), dropped)
    assert compiler.models == 1
    compiler.finish()
    assert compiler.models == 2 and launches(function, region, params, normal(8, 64)) == (1, 1)


def test_weights_that_change_meanwhile_get_their_variant_too(compiler):
    function, sets = jax.jit(region), [on_npu(weights(seed)) for seed in range(3)]
    assert [launches(function, region, params)[0] for params in sets] == [0] * 3
    compiler.finish()
    assert [launches(function, region, params)[0] for params in sets] == [1] * 3 and compiler.models == 2


def test_a_function_that_is_dropped_still_fills_the_cache(compiler, cache_folder):
    jax.jit(mixed)(on_npu(weights()), batch())
    jax.clear_caches(), compiler.finish()
    assert launches(jax.jit(mixed), mixed, on_npu(weights())) == (1, 1)


def test_a_constant_that_is_donated_meanwhile_leaves_nothing_stale(compiler, cache_folder, monkeypatch):
    is_hashed, may_plan, build = threading.Event(), threading.Event(), Builder.build

    def late(builder, share):
        is_hashed.set(), may_plan.wait(60)
        return build(Builder(builder.request, builder.constants, builder.device, builder.tell), share)

    monkeypatch.setattr(Builder, "build", late)
    function, params = jax.jit(mixed), jax.jit(lambda p: jax.tree.map(jnp.negative, p))(on_npu(weights()))
    original = jax.tree.map(np.array, params)
    function(params, batch())
    assert is_hashed.wait(60)
    jax.jit(lambda p: jax.tree.map(jnp.negative, p), donate_argnums=0)(params)
    may_plan.set(), compiler.finish(), jax.clear_caches()
    function, params = jax.jit(mixed), on_npu(original)
    assert launches(function, mixed, params) == (0, 0)
    compiler.finish()
    assert launches(function, mixed, params) == (1, 1)


def test_a_donated_cache_is_right_across_the_switch(compiler):
    def step(p, cache, x, at):
        cache = lax.dynamic_update_slice(cache, q := jnp.tanh(x @ p["w"]), (at, 0))
        return jax.nn.softmax(q @ cache.T) @ cache, cache

    function, params, plain = jax.jit(step, donate_argnums=1), on_npu(weights()), np.zeros((8, 64), np.float32)
    cache = on_npu(plain)
    with counting() as grown:
        for at in range(8):
            if at == 4:
                compiler.finish()
            y, cache = function(params, cache, x := normal(1, 64, seed=at), at)
            expected, plain = on_cpu(step, weights(), plain, x, at)
            assert_close((y, cache), (expected, plain), 2e-2)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (4, 0)


def test_threads_share_one_compile_and_are_right_across_the_switch(compiler):
    function, params, expected = jax.jit(mixed), on_npu(weights()), on_cpu(mixed, weights(), batch())

    def call(number):
        if number == 20:
            compiler.finish()
        return function(params, batch())

    with counting() as grown, ThreadPoolExecutor(4) as threads:
        for actual in threads.map(call, range(60)):
            assert_close(actual, expected, 2e-2)
    assert compiler.models == 1 and 0 < grown["region_calls"] <= 44 and not grown["host_fallbacks"]


def test_a_refusal_is_told_as_any_other(compiler, caplog):
    compiler.error = worker.CompilerError("rank 6", worker.Outlook.CERTAIN)
    function, params = jax.jit(program := lambda p, x: x @ p["w"] + p["b"]), on_npu(weights())
    launches(function, program, params)
    compiler.finish()
    assert launches(function, program, params) == (0, 0)
    (warning,) = caplog.messages
    assert "dot_general at test_background.py" in warning and "runs on the host: rank 6" in warning


def test_an_error_is_told_at_once_and_raised_by_later_calls(compiler, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_STRICT", "1")
    function, params = jax.jit(lambda p, x: jnp.dot(x, p["w"], precision="highest") + p["b"]), on_npu(weights())
    function(params, batch())
    compiler.finish()
    assert "failed to compile in the background" in caplog.text and "JAX_NPU_STRICT" in caplog.text
    for _ in range(2):
        with pytest.raises((RuntimeError, ValueError), match="JAX_NPU_STRICT is set, and dot_general"):
            function(params, batch())


def test_the_examples_say_when_the_npu_takes_over(compiler, capsys):
    function, params, takeover, said = jax.jit(mixed), on_npu(weights()), Takeover(), []
    for turn in range(4):
        if turn == 2:
            compiler.finish()
        with takeover.watching():
            function(params, batch())
        said.append(capsys.readouterr().err)
    assert said == ["[The CPU answers while the NPU's compiler works.]\n", "", "[The NPU has taken over.]\n", ""]


@pytest.mark.skipif(os.name != "posix", reason="reads the worker's niceness")
def test_the_worker_gives_way_and_exit_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (hanging := tmp_path / "compiler.py").write_text("import time; time.sleep(600)")
    code = """
        import atexit, os, time, jax, jax_npu, numpy as np, psutil
        atexit.register(jax_npu.wait_for_compiles)
        x = jax.device_put(np.ones((64, 64), "f"), jax.devices("npu")[0])
        assert ((square := jax.jit(lambda x: x @ x))(x) == 64).all()
        while not (workers := [each for each in psutil.Process().children() if each.nice() >= 10]):
            time.sleep(0.05)
        assert os.getpgid(workers[0].pid) != os.getpgid(0)  # So Ctrl-C in a terminal spares it.
        print(workers[0].pid)
    """
    result = run_python(code, JAX_NPU_BACKGROUND="1", JAX_NPU_COMPILER=f"{sys.executable} {hanging}", TMPDIR=scratch)
    assert (result.returncode, result.stderr) == (0, "")
    assert not psutil.pid_exists(int(result.stdout)) and not list(scratch.iterdir())
