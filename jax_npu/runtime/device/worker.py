"""Runs Intel's compiler in another process, because it can crash, hang, or take all the memory there is."""

import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from jax_npu import config
from jax_npu.runtime.device.messages import DEVICE_LOST_CODE, is_temporary, reason_in

_SCRIPT = Path(__file__).with_name("worker_main.py")
_POLL_SECONDS = 0.05
_OUTPUT_BYTES = 1 << 20
_DAY = 24 * 3600.0
# SIGHUP, SIGINT, SIGKILL and SIGTERM, as Python and as a shell report them, and Ctrl-C on Windows.
_KILLED = {code for number in (1, 2, 9, 15) for code in (-number, 128 + number)} | {0xC000013A}
_DRIVER_FIX = "install " + (
    "the latest NPU driver"
    if sys.platform == "win32"
    else "intel-driver-compiler-npu, of the same release as the driver"
)


class CompilerError(RuntimeError):
    """A failed compile. For `lasts` seconds, another try under the same limits is expected to fail in the same way."""

    def __init__(self, reason: str, lasts: float = 0) -> None:
        super().__init__(reason)
        self.lasts = lasts


class DeviceLost(CompilerError):
    """The driver's compiler needs the device, which is gone."""


def limits() -> tuple[float, float]:
    """The most seconds and megabytes that one compile may take."""
    return config.COMPILE_SECONDS.get(), config.COMPILE_MB.get() or psutil.virtual_memory().total * 3 // 4 // 2**20


def compile_blob(
    xml: Path, blob: Path, properties: Mapping[str, str], through_driver: bool = False, seconds: float = math.inf
) -> str:
    """Writes `blob`, and a file beside it. Returns what the compiler printed, or raises CompilerError.

    `seconds` can shorten the deadline.
    """
    answer = blob.with_suffix(".json")
    python = config.COMPILER.get() or (sys.executable,)
    paths = [str(path.absolute()) for path in (_SCRIPT, xml, blob, answer)]
    command = [*python, *paths, *(f"{name}={value}" for name, value in properties.items())]
    status, output = _run(command, through_driver, seconds)
    if status in _KILLED:
        raise CompilerError(f"Intel's compiler was killed ({_ending(status)})")
    is_the_drivers = through_driver and not config.COMPILER.get()
    with suppress(OSError, ValueError):
        match json.loads(answer.read_bytes()):
            case {"sha256": digest} if digest == _sha256(blob):
                return output
            case {"devices": ""} if is_the_drivers:
                raise DeviceLost("the compiler's process finds no NPU")
            case {"unsaved": str(message)}:
                raise CompilerError(f"its compiled region cannot be saved: {reason_in(message)}")
            case {"refused": str(message)} | {"unavailable": str(message)} if DEVICE_LOST_CODE in message:
                raise DeviceLost(reason_in(message))
            # Some compilers print their reason, and raise a bare error.
            case {"refused": str(message)} | {"unavailable": str(message)} if is_temporary(message + output):
                raise CompilerError(f"Intel's compiler cannot work just now: {reason_in(message)}")
            case {"refused": str(message)}:
                reason = reason_in(f"{message}\n{output}")
                raise CompilerError(f"Intel's compiler refused its region: {reason}", math.inf)
            case {"unavailable": str(message)} if config.PROPERTIES.get() and "UNSUPPORTED_FEATURE" not in message:
                raise CompilerError(
                    f"Intel's compiler takes no model, so check JAX_NPU_PROPERTIES: {reason_in(message)}"
                )
            case {"unavailable": str(message), "devices": _} if is_the_drivers:
                raise CompilerError(
                    f"the NPU's driver has no compiler that works ({reason_in(message)}): {_DRIVER_FIX}"
                )
            case {"unavailable": str(message)}:
                raise _unavailable(python[0], reason_in(message))
    what = f"crashed ({_ending(status)})" if status else "gave no valid answer"
    # A crash is remembered only for a day, since on Windows a killed worker looks like one that crashed.
    lasts = 0 if is_temporary(output) else _DAY
    raise CompilerError(f"Intel's compiler {what}: {reason_in(output) or 'it printed nothing'}", lasts)


def _run(command: Sequence[str], through_driver: bool = False, seconds: float = math.inf) -> tuple[int, str]:
    # This acts as -P for any command. It keeps the script's folder off sys.path, where its files could hide modules.
    environment = os.environ | {"PYTHONSAFEPATH": "1"}
    try:
        # The streams are pipes, because Windows Python under Wine cannot start if they are files.
        process = subprocess.Popen(
            command, bufsize=0, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise _unavailable(command[0], error.strerror or str(error)) from error
    assert process.stdin and process.stdout
    output = bytearray()
    reader = threading.Thread(target=_keep_tail, args=(process.stdout, output), daemon=True)
    try:
        reader.start()
        _watch(process, through_driver, min(seconds, limits()[0]))
    finally:
        family = _family(process)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.stdin.close()
        process.wait()
    reader.join(2)  # A daemon that the command started, such as Wine's server, may keep the pipe open.
    return process.returncode, output.decode(errors="replace")


def _watch(process: subprocess.Popen[bytes], through_driver: bool, seconds: float) -> None:
    megabytes = limits()[1]
    start = last_busy = time.monotonic()
    work = 0.0
    while process.poll() is None:
        now, usage = time.monotonic(), [_usage(member) for member in _family(process)]
        if abs((total := sum(cpu_seconds for cpu_seconds, _ in usage)) - work) > _POLL_SECONDS:
            work, last_busy = total, now
        if now > start + seconds:
            reason = f"Intel's compiler timed out after {seconds:g} s (JAX_NPU_COMPILE_SECONDS sets the deadline)"
            if through_driver and now - last_busy > seconds / 10:  # An idle compiler is no fault of the region.
                raise CompilerError(f"{reason}. It had stopped computing, so the driver may have hung")
            raise CompilerError(reason, _DAY)  # Remember it only for a day: the machine may have been busy.
        if sum(resident for _, resident in usage) > megabytes * 2**20:
            reason = f"Intel's compiler took more than {megabytes:g} MB of memory (JAX_NPU_COMPILE_MB sets the cap)"
            raise CompilerError(reason, math.inf)
        time.sleep(_POLL_SECONDS)


def _family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """The process and its descendants, since a script or a Windows venv's launcher may start the real worker."""
    if process.returncode is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            return [root, *root.children(recursive=True)]
    return []


def _usage(process: psutil.Process) -> tuple[float, int]:
    """The process's seconds of CPU time, and its resident bytes."""
    try:
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    except psutil.Error:
        return 0, 0


def _keep_tail(stream: IO[bytes], output: bytearray) -> None:
    with stream:
        while chunk := stream.read(1 << 16):
            output += chunk
            del output[:-_OUTPUT_BYTES]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _ending(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status}" if status < 256 else f"exit status {status:#x}"


def _unavailable(program: str, cause: str) -> CompilerError:
    return CompilerError(
        f"Intel's NPU compiler is not available through {program} ({cause}): "
        "set JAX_NPU_COMPILER to a command that starts a Python whose OpenVINO has it, as docs/compiling.md shows"
    )
