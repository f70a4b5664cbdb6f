"""Ctrl-C, exit with work in flight, and the GIL."""

import gc
import os
import signal
import sys
import textwrap
import threading
from pathlib import Path

import jax
import pytest

from jax_npu import jax_bridge
from programs import PROGRAMS, batch, weights
from support import assert_close, on_cpu, on_npu, run_python

each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def run_with_programs(code):
    prelude = f"""
        import os, signal, sys, threading
        sys.path.append({str(Path(__file__).parents[1])!r})
        import jax, numpy as np
        from programs import PROGRAMS, batch, weights
        from support import on_npu
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        params, x = on_npu((weights(), batch()))
    """
    return run_python(textwrap.dedent(prelude) + textwrap.dedent(code))


@pytest.fixture
def send_soon():
    """Sends this process a signal after a delay, with the given handler."""
    previous, timers = signal.getsignal(signal.SIGINT), []

    def send(seconds, handler=signal.default_int_handler):
        signal.signal(signal.SIGINT, handler)
        timers.append(threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)))
        timers[-1].start()

    gc.disable()  # Python drops an interrupt that lands in a collector's callback, and JAX has one on every backend.
    yield send
    gc.enable()
    for timer in timers:
        timer.cancel()
        timer.join()
    signal.signal(signal.SIGINT, previous)


@posix_only
@each_program
@pytest.mark.parametrize("falls_back", [False, True])
def test_ctrl_c_in_a_loop_of_calls_is_a_keyboard_interrupt(program, falls_back, send_soon):
    values = batch() * (float("nan") if falls_back else 1)
    function, (params, x) = jax.jit(program), on_npu((weights(), values))
    for _ in range(5):
        function(params, x).__array__()
    for attempt in range(30):
        try:  # Not `pytest.raises`, which would let a late interrupt replace another error.
            send_soon(0.001 + attempt * 1e-4)
            while True:
                function(params, x).__array__()
        except KeyboardInterrupt:
            pass
    assert_close(function(params, x), on_cpu(program, weights(), values))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_interrupted_compile_can_be_tried_again(error, monkeypatch):
    def interrupted(*args, **kwargs):
        raise error

    program = PROGRAMS["mixed"]
    function, arguments = jax.jit(program), on_npu((weights(), batch()))
    with monkeypatch.context() as patch, pytest.raises(type(error)) as raised:
        patch.setattr("jax_npu.runtime.building.builder.Builder.build", interrupted)
        function(*arguments)
    assert raised.value is error
    assert_close(function(*arguments), on_cpu(program, weights(), batch()))


@posix_only
def test_ctrl_c_ends_the_wait_for_an_endless_program():
    done = run_with_programs("""
        for name in ("host", "mixed"):
            step = lambda _, x: PROGRAMS[name](params, x)
            loop = jax.jit(lambda count, x: jax.lax.fori_loop(0, count, step, x))
            expected = np.asarray(loop(2, x))
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                loop(2**31 - 1, x)
            except KeyboardInterrupt:
                print(np.array_equal(loop(2, x), expected))
        sys.exit(7)
    """)
    assert (done.returncode, done.stdout.split(), done.stderr) == (7, ["True"] * 2, "")


def test_the_interpreter_exits_while_threads_call_and_compile():
    done = run_with_programs("""
        import itertools, logging
        logging.getLogger("jax_npu").setLevel(logging.ERROR)  # The calls with NaN are meant to fall back.
        calls = [(jax.jit(program), batch() * factor) for program in PROGRAMS.values() for factor in (1, np.nan)]
        for function, x in calls:
            function(params, x)
        compiles = ((jax.jit(lambda *args: PROGRAMS["mixed"](*args)), batch()) for _ in itertools.count())
        jobs = [compiles, *map(itertools.repeat, calls)]
        started = threading.Barrier(len(jobs) + 1)

        def work(job):
            for index, (function, x) in enumerate(job):
                np.asarray(function(params, x))
                if index == 0:
                    started.wait()

        for job in jobs:
            threading.Thread(target=work, args=(job,), daemon=True).start()
        started.wait()
        threading.Event().wait(0.1)
        sys.exit(7)
    """)
    assert (done.returncode, done.stderr) == (7, "")


@pytest.mark.parametrize("package, waited_for", [("jax", True), ("jax_npu", False)])
def test_exit_waits_only_for_other_threads_that_are_in_jax(package, waited_for):
    installed = {}
    file = Path(jax.__file__).parents[1] / package / "module.py"
    exec(compile("def call(*steps): return [step() for step in steps]", file, "exec"), installed)
    meet = threading.Barrier(2).wait
    other = threading.Thread(target=installed["call"], args=(meet, meet))
    other.start()
    _, found, _ = installed["call"](meet, jax_bridge.threads_in_jax, meet)
    other.join()
    assert list(found) == [other.ident] * waited_for


@each_program
def test_a_call_releases_the_gil(program):
    function, (params, x) = jax.jit(program), on_npu((weights(width=512), batch(width=512)))
    for _ in range(5):
        function(params, x)
    calling, seen, interval = threading.Event(), [], sys.getswitchinterval()

    def watch():
        calling.wait()
        seen.append(True)

    watcher = threading.Thread(target=watch)
    sys.setswitchinterval(1000)  # So the watcher runs only if a call lets go by itself.
    try:
        watcher.start()
        calling.set()
        for _ in range(100_000):
            if seen:
                break
            function(params, x)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
