"""Intel's compiler is played by small programs here. tests/runtime/device/test_intel_compiler.py has the real one."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import jax
import psutil
import pytest

from jax_npu import cli
from jax_npu.profiler import progress
from jax_npu.runtime.device import intel_compiler, worker
from support import assert_close, counting, normal, on_cpu, on_npu

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")

PRELUDE = """
import os, pathlib, runpy, signal, subprocess, sys, time
from unittest.mock import DEFAULT, MagicMock
script, xml, blob, answer = sys.argv[1:5]

def note(pid):
    with open(pathlib.Path(__file__).with_name("pids"), "a") as file:
        print(pid, file=file)

def hang(*args):
    note(subprocess.Popen([sys.executable, "-c", "input()"]).pid)
    time.sleep(600)

def work(compile_model=None, stays=False):
    "Runs the real worker on a mock of OpenVINO, for one job unless it stays."
    ov = sys.modules["openvino"] = sys.modules["openvino.opset13"] = MagicMock()
    ov.Core().compile_model().export_model().getvalue.return_value = b"blob"
    ov.Core().compile_model.side_effect = compile_model
    worker = runpy.run_path(script)
    if stays:
        worker["main"](sys.argv[2:])
    worker["listen"]()
    worker["do"](*sys.argv[2:])

note(os.getpid())
"""
# What the compiler does, what the user is told, and whether the next run is spared the wait.
FAULTS = {
    "refuses": (
        "work([RuntimeError('Exception from core.cpp:1:\\nrank 6'), None])",
        "refused its region: rank 6",
        True,
    ),
    "crashes": ("print('\\x1b[31mbad size', flush=True); os._exit(3)", "crashed (exit status 3): bad size", True),
    "is out of memory": ("work([RuntimeError('std::bad_alloc'), None])", "just now: std::bad_alloc", False),
    "is killed": ("os.kill(os.getpid(), signal.SIGKILL)", "was killed (SIGKILL)", False),
    "is missing": ("work(RuntimeError('no library'))", "(no library): set JAX_NPU_COMPILER", False),
    "has no openvino": ("sys.modules['openvino'] = None; sys.argv.pop(0); exec(open(script).read())", "openv", False),
    "prints garbage": ("sys.stdout.buffer.write(bytes(range(256)) * 20_000)", "gave no valid answer", True),
    "answers garbage": ("open(answer, 'wb').write(bytes(range(256)))", "gave no valid answer", True),
    "spoils the blob": ("work(); open(blob, 'wb').write(b'bolb')", "gave no valid answer", True),
}


@pytest.fixture
def compiler(cache_folder, monkeypatch, tmp_path):
    def install(code, name="fake compiler.py"):
        worker.end_idle_workers()
        (tmp_path / name).write_text(PRELUDE + code)
        monkeypatch.setenv("JAX_NPU_COMPILER", shlex.join([sys.executable, str(tmp_path / name)]))

    yield install
    worker.end_idle_workers()


def layer(w, x):
    return jax.nn.relu(x @ w)


def run():
    """Calls it as a new process would, and checks the answer. Returns the count of compiles, and where it ran."""
    jax.clear_caches()
    args = normal(16, 16), normal(4, 16)
    with counting() as grown:
        actual = jax.jit(layer)(*on_npu(args))
    assert_close(actual, on_cpu(layer, *args), 2e-2)
    return grown["device_compiles"], "device" if grown["device_flops"] else "host"


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def started(folder):
    return [*map(int, (folder / "pids").read_text().split())] if (folder / "pids").exists() else []


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_the_region_its_place(fault, compiler, caplog):
    code, message, remembered = FAULTS[fault]
    compiler(code)
    assert run() == (1, "host")
    assert message in caplog.messages[-1] and "test_worker.py" in caplog.messages[-1]
    assert run() == (0 if remembered else 1, "host")
    assert ("remembered" in caplog.text) == remembered
    assert all(message.isprintable() for message in caplog.messages)


def test_one_refusal_does_not_compile_the_other_regions_again(compiler, monkeypatch):
    def two_regions(w, x):
        return jax.numpy.sort(layer(w, x)) @ w

    compiler("work(None if 'Relu' in open(xml).read() else [RuntimeError('no bare dot'), None])")
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "0")
    args = normal(16, 16, scale=0.2), normal(4, 16)
    with counting() as grown:
        actual = jax.block_until_ready(jax.jit(two_regions)(*on_npu(args)))
    assert (grown["device_compiles"], grown["region_calls"]) == (2, 1)
    assert_close(actual, on_cpu(two_regions, *args))


def test_one_process_serves_many_compiles_and_each_gets_its_own_output(compiler, tmp_path):
    compiler("work(lambda xml, *_: print(xml) or DEFAULT, stays=True)")
    for name in "abc":
        assert worker.compile_blob(tmp_path / name, tmp_path / "blob", {}).split() == [str(tmp_path / name)]
    assert len(started(tmp_path)) == 1


def test_a_kept_worker_that_dies_is_no_fault_of_the_next_model(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "0")
    compiler("work([DEFAULT, SystemExit(3)], stays=True)")
    assert [run(), run()] == [(1, "device")] * 2
    os.kill(started(tmp_path)[-1], signal.SIGKILL)
    assert run() == (1, "device")
    assert len(started(tmp_path)) == 3


def test_a_command_that_does_not_exist(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("JAX_NPU_COMPILER", str(tmp_path / "python"))
    assert run() == (1, "host")
    assert "No such file or directory): set JAX_NPU_COMPILER" in caplog.text


@pytest.mark.parametrize(
    ("code", "option", "low", "message"),
    [
        ("hang()", "JAX_NPU_COMPILE_SECONDS", "0.5", "timed out after 0.5 s"),
        ("subprocess.run([sys.executable, '-c', 'x = b\"x\" * 2**27; input()'])", "JAX_NPU_COMPILE_MB", "90", "90 MB"),
    ],
)
def test_a_limit_is_kept_and_remembered_until_it_is_raised(code, option, low, message, compiler, monkeypatch, caplog):
    compiler(code)
    monkeypatch.setenv(option, low)
    assert run() == (1, "host")
    assert message in caplog.text and option in caplog.text
    assert not psutil.Process().children()
    compiler("work()")
    assert run() == (0, "host")
    monkeypatch.setenv(option, "500")
    assert [run(), run()] == [(1, "device"), (0, "device")]


def test_a_crash_is_forgotten_with_another_command_with_the_cache_and_in_time(compiler, monkeypatch):
    compiler("os._exit(3)")
    assert [run(), run()] == [(1, "host"), (0, "host")]
    compiler("os._exit(3)", "another.py")
    assert run() == (1, "host")
    cli.main(["cache", "clear"])
    assert run() == (1, "host")
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert run() == (1, "host")


def test_a_timeout_is_forgotten_in_time(compiler, monkeypatch):
    compiler("hang()")
    monkeypatch.setenv("JAX_NPU_COMPILE_SECONDS", "0.01")
    assert [run(), run()] == [(1, "host"), (0, "host")]
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert run() == (1, "host")


def test_the_workers_neighbours_shadow_no_module(monkeypatch, tmp_path):
    (tmp_path / "openvino.py").write_text("import refusals")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(worker.CompilerError, match="No module named 'refusals'"):
        worker.compile_blob(tmp_path / "a.xml", tmp_path / "a.blob", {})


def test_a_cached_region_must_still_pass_a_compiler_that_it_has_not_met(cache_folder, compiler):
    assert run() == (1, "device")
    compiler("os._exit(3)")
    assert run() == (1, "host")


def test_ctrl_c_stops_it_and_leaves_nothing_behind(compiler, cache_folder, tmp_path):
    compiler("hang()")
    code = """if True:
        import signal, jax
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jax.jit(lambda x: x @ x)(jax.device_put(jax.numpy.ones((8, 8)), jax.devices("npu")[0]))
    """
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as parent:
        wait_until(lambda: len(started(tmp_path)) == 2)
        parent.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in parent.communicate()[1]
    wait_until(lambda: all(map(has_ended, started(tmp_path))))
    assert not cache_folder.exists()


def test_it_dies_with_its_parent(compiler, tmp_path):
    compiler("work(lambda *args: note(os.getpid()) or time.sleep(600))")
    code = (
        "from jax_npu.runtime.device.worker import Path, compile_blob; compile_blob(Path('a.xml'), Path('a.blob'), {})"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_until(lambda: len(started(tmp_path)) == 2)
        parent.kill()
    wait_until(lambda: all(map(has_ended, started(tmp_path))))


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_compile_shows_progress(terminal, monkeypatch, capsys, caplog):
    reported = threading.Event()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: reported.set() or terminal)
    with progress.progress("compiling f"):
        assert reported.wait(120)
    shown = capsys.readouterr().err
    assert (" s compiling f" in shown and shown.endswith(" \r")) == terminal
    assert ("compiling f" in caplog.text) != terminal


def test_estimates(compiler, tmp_path):
    (xml := tmp_path / "model.xml").touch()
    compiler("work(); assert 'NPU_PLATFORM=3720' in sys.argv; print('[INFO] Estimated inference latency: 12.5 us')")
    assert intel_compiler.estimate_ir(xml, "3720") == 12.5
    compiler("work()")
    with pytest.raises(worker.CompilerError, match="printed no estimate"):
        intel_compiler.estimate_ir(xml, "4000")
    with pytest.raises(ValueError, match="use one of '3720', '4000', '5010'"):
        intel_compiler.estimate_ir(xml, "Lunar Lake")


def test_a_function_returns_to_the_device_when_the_compiler_works_again(compiler, tmp_path):
    function, args = jax.jit(layer), on_npu((normal(16, 16), normal(4, 16)))

    def device_flops():
        with counting() as grown:
            function(*args)
        return grown["device_flops"]

    compiler(FAULTS["is killed"][0])
    assert not any(device_flops() for _ in range(5))
    assert len(started(tmp_path)) == 2  # Each retry waits longer than the last.
    compiler("work()")
    assert device_flops()
