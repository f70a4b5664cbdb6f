"""Tells the user about a long wait."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jax_npu.log import logger

QUIET_SECONDS = 2.0

_silent_threads: set[int] = set()


def silence_this_thread() -> None:
    """For a thread that nobody waits for."""
    _silent_threads.add(threading.get_ident())


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Shows a long wait: on a terminal as a clock that is wiped at the end, and elsewhere as one line in the log."""
    done = threading.Event()
    if threading.get_ident() in _silent_threads:
        done.set()
    reporter = threading.Thread(target=_report, args=(activity, time.monotonic(), done), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _report(activity: str, start: float, done: threading.Event) -> None:
    if done.wait(QUIET_SECONDS):
        return
    if not (sys.stderr and sys.stderr.isatty()):
        logger.warning("jax-npu: %s, which may take a while", activity)
        return
    while True:
        # A line that wraps cannot be overwritten.
        line = f"jax-npu: {time.monotonic() - start:.0f} s {activity}"[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if done.wait(1):
            break
    print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
