"""Starts, watches and ends the process that Intel's compiler runs in."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from jax_npu.runtime.device.worker_main import DONE

_SCRIPT = Path(__file__).with_name("worker_main.py")
_POLL_SECONDS = 0.05
_LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)  # Windows has classes, and Linux has niceness.
_OUTPUT_BYTES = 1 << 20


class OutOfTime(Exception):
    def __init__(self, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds  # For how long the worker had used no CPU time by then.


class OutOfMemory(Exception):
    pass


class Worker:
    """A process of worker_main.py. A job is that script's arguments."""

    def __init__(self, python: Sequence[str], job: Sequence[str], gives_way: bool) -> None:
        """Starts it on its first job, at a low priority if it `gives_way`. Raises OSError if it cannot start."""
        self.python, self.gives_way = tuple(python), gives_way
        self._process = subprocess.Popen(
            [*python, str(_SCRIPT.absolute()), *job],
            bufsize=0,
            # This acts as -P for any command. It keeps the script's folder off sys.path, where it could hide modules.
            env=os.environ | {"PYTHONSAFEPATH": "1"},
            # The streams are pipes, because Windows Python under Wine cannot start if they are files.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C reaches a whole process group. It is meant for a call, and not for a compile in the background.
            process_group=0 if gives_way else None,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0) if gives_way else 0,
        )
        self._output, self._is_done = bytearray(), threading.Event()
        self._reader = threading.Thread(target=self._keep_tail, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def give(self, job: Sequence[str]) -> None:
        """Gives an idle worker its next job. If it has ended meanwhile, `wait` finds that out."""
        assert self._process.stdin
        self._output.clear()
        self._is_done.clear()
        with suppress(OSError):
            self._process.stdin.write(json.dumps(job).encode() + b"\n")

    def wait(self, seconds: float, megabytes: float) -> bool:
        """Waits for the job to end, within these limits. Returns whether the worker is ready for another."""
        start = last_busy = time.monotonic()
        work = 0.0
        while self._process.poll() is None:
            for member in self._family() if self.gives_way else ():
                with suppress(psutil.Error):
                    member.nice(_LOW_PRIORITY)
            now, (cpu_seconds, resident) = time.monotonic(), self.usage()
            if abs(cpu_seconds - work) > _POLL_SECONDS:
                work, last_busy = cpu_seconds, now
            if now > start + seconds:
                raise OutOfTime(now - last_busy)
            if resident > megabytes * 2**20:
                raise OutOfMemory
            if self._is_done.wait(_POLL_SECONDS):
                return True
        return False

    def end(self) -> int:
        """Ends the process and its descendants. Returns its exit status."""
        assert self._process.stdin
        for member in self._family():
            with suppress(psutil.Error):
                member.kill()
        self._process.stdin.close()
        self._process.wait()
        self._reader.join(2)  # A daemon that the command started, such as Wine's server, may keep the pipe open.
        return self._process.returncode

    @property
    def output(self) -> str:
        """What it printed for the last job."""
        return self._output.decode(errors="replace").replace(DONE, "")

    def usage(self) -> tuple[float, int]:
        """The seconds of CPU time, and the resident bytes, of the process and its descendants."""
        seconds, resident = 0.0, 0
        for member in self._family():
            with suppress(psutil.Error):
                seconds, resident = seconds + sum(member.cpu_times()[:2]), resident + member.memory_info().rss
        return seconds, resident

    def _family(self) -> list[psutil.Process]:
        """The process and its descendants, since a script or a Windows venv's launcher may start the real worker."""
        if self._process.returncode is None:
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _keep_tail(self, stream: IO[bytes]) -> None:
        with stream:
            while chunk := stream.read(1 << 16):
                self._output += chunk
                del self._output[:-_OUTPUT_BYTES]
                if DONE.encode() in self._output[-len(chunk) - len(DONE) :]:
                    self._is_done.set()
