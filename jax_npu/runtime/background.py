"""The one thread on which compiles run when no call is to wait for them."""

import atexit
import ctypes
import functools
import itertools
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from jax_npu.log import logger
from jax_npu.profiler import progress

# At exit, a job stops as soon as it is back in Python, but XLA or OpenVINO cannot be interrupted.
_SECONDS_TO_STOP = 10

_jobs: queue.PriorityQueue[tuple[bool, int, Callable[[], object]]] = queue.PriorityQueue()
_tickets = itertools.count()
_starting, _stopped = threading.Lock(), threading.Event()


def submit(job: Callable[[], object], gives_way: bool = False) -> None:
    """Queues the job. Jobs run in order, except that one which `gives_way` also waits for later ones that do not."""
    with _starting:
        _start()
    _jobs.put((gives_way, next(_tickets), job))


def wait_for_compiles() -> None:
    """Returns when no compile is running or queued in the background.

    Those are the compiles of JAX_NPU_BACKGROUND, and of the faster models that a busy function gets.
    """
    if not _stopped.is_set():  # A handler at exit may call this after ours.
        _jobs.join()


@functools.cache
def _start() -> None:
    # The thread keeps the usual priority: XLA's and OpenVINO's threads may be started from it, and would inherit it.
    thread = threading.Thread(target=_work, name="jax-npu compiles", daemon=True)
    thread.start()
    atexit.register(_stop, thread)


def _work() -> None:
    progress.silence_this_thread()
    with suppress(SystemExit):
        while not _stopped.is_set():
            try:
                _jobs.get()[-1]()
            except Exception:
                logger.exception("jax-npu: a job in the background failed")
            _jobs.task_done()


def _stop(thread: threading.Thread) -> None:
    """Interrupts the thread as Ctrl-C interrupts a call, so that its job ends the worker and removes its files."""
    _stopped.set()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    _jobs.put((False, -1, lambda: None))  # An idle thread must wake to notice.
    thread.join(_SECONDS_TO_STOP)
