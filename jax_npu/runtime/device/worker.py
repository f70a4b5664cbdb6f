"""Runs Intel's compiler in another process, because it can crash, hang, or take all the memory there is."""

import atexit
import enum
import hashlib
import json
import math
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from jax_npu.config import Options
from jax_npu.runtime.device.messages import DEVICE_LOST_CODE, is_temporary, reason_in
from jax_npu.runtime.device.worker_process import OutOfMemory, OutOfTime, Worker
from jax_npu.target import PLATFORMS

_MOST_IDLE_BYTES = 1 << 30  # A worker that has grown beyond this is ended, so that its memory is free again.
# SIGHUP, SIGINT, SIGKILL and SIGTERM, as Python and as a shell report them, and Ctrl-C on Windows.
_KILLED = {code for number in (1, 2, 9, 15) for code in (-number, 128 + number)} | {0xC000013A}
_DRIVER_FIX = "install " + (
    "the latest NPU driver"
    if sys.platform == "win32"
    else "intel-driver-compiler-npu, of the same release as the driver"
)

_idle: list[Worker] = []


class Outlook(enum.Enum):
    """Whether another try under the same limits would fail in the same way."""

    PASSING = enum.auto()
    LIKELY = enum.auto()
    CERTAIN = enum.auto()


class CompilerError(RuntimeError):
    def __init__(self, reason: str, outlook: Outlook = Outlook.PASSING) -> None:
        super().__init__(reason)
        self.outlook, self.lasts = outlook, outlook != Outlook.PASSING


class DeviceLost(CompilerError):
    """The driver's compiler needs the device, which is gone."""


def limits(options: Options) -> tuple[float, float]:
    """The most seconds and megabytes that one compile may take."""
    return options.compile_seconds, options.compile_mb or psutil.virtual_memory().total * 3 // 4 // 2**20


def offline_properties(platform: str, options: Options) -> dict[str, str]:
    """The properties to compile for a platform. They choose the wheel's compiler, since the driver's needs an NPU."""
    if platform not in PLATFORMS:
        raise ValueError(f"{platform!r} is not an NPU platform: use one of {', '.join(map(repr, PLATFORMS))}")
    return {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform} | options.properties


def compile_blob(
    xml: Path,
    blob: Path,
    properties: Mapping[str, str],
    through_driver: bool = False,
    seconds: float = math.inf,
    options: Options | None = None,
) -> str:
    """Writes `blob`, and a file beside it. Returns what the compiler printed, or raises CompilerError.

    `seconds` can shorten the deadline.
    """
    answer, options = blob.with_suffix(".json"), options or Options()
    python = options.compiler or (sys.executable,)
    job = [*(str(path.absolute()) for path in (xml, blob, answer)), *map("=".join, properties.items())]
    status, output = _run(python, job, through_driver, min(seconds, options.compile_seconds), options)
    if status in _KILLED:
        raise CompilerError(f"Intel's compiler was killed ({_ending(status)})")
    is_the_drivers = through_driver and not options.compiler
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
                raise CompilerError(f"Intel's compiler refused its region: {reason}", Outlook.CERTAIN)
            case {"unavailable": str(message)} if options.properties and "UNSUPPORTED_FEATURE" not in message:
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
    # A crash is not certain to repeat, since on Windows a killed worker looks like one that crashed.
    outlook = Outlook.PASSING if is_temporary(output) else Outlook.LIKELY
    raise CompilerError(f"Intel's compiler {what}: {reason_in(output) or 'it printed nothing'}", outlook)


@atexit.register
def end_idle_workers() -> None:
    while worker := _take_idle():
        worker.end()


def _take_idle() -> Worker | None:
    with suppress(IndexError):
        return _idle.pop()
    return None


def _run(
    python: tuple[str, ...], job: Sequence[str], through_driver: bool, seconds: float, options: Options
) -> tuple[int, str]:
    """Has a worker do the job. Returns its exit status, which is 0 if it did not end by itself, and what it printed.

    A worker that JAX_NPU_COMPILER starts is kept for the next job, since Wine takes longer to start than most compiles.
    """
    kept = _take_idle()
    if kept and ((kept.python, kept.gives_way) != (python, options.background) or through_driver):
        kept.end()
        kept = None
    try:
        worker = kept or Worker(python, job, gives_way=options.background)
    except OSError as error:
        raise _unavailable(python[0], error.strerror or str(error)) from error
    is_ready = False
    try:
        if kept:
            kept.give(job)
        is_ready = worker.wait(seconds, limits(options)[1])
    except OutOfTime as late:
        reason = f"Intel's compiler timed out after {seconds:g} s (JAX_NPU_COMPILE_SECONDS sets the deadline)"
        if through_driver and late.idle_seconds > seconds / 10:  # An idle compiler is no fault of the region.
            raise CompilerError(f"{reason}. It had stopped computing, so the driver may have hung") from None
        raise CompilerError(reason, Outlook.LIKELY) from None  # The machine may have been busy.
    except OutOfMemory:
        if not kept:
            reason = (
                f"Intel's compiler took more than {limits(options)[1]:g} MB of memory (JAX_NPU_COMPILE_MB sets the cap)"
            )
            raise CompilerError(reason, Outlook.CERTAIN) from None
    finally:
        stays = is_ready and bool(options.compiler) and not through_driver and worker.usage()[1] < _MOST_IDLE_BYTES
        status = 0 if stays else worker.end()
    if kept and not is_ready:  # A reused worker may fail because of earlier jobs, so a new one tries again.
        return _run(python, job, through_driver, seconds, options)
    output = worker.output
    if stays:
        _idle.append(worker)
    return 0 if is_ready else status, output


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
