"""Runs the cases on the device and on the CPU, and reports how they compare."""

import getpass
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_npu import config, explain, freeze, stats
from jax_npu.checkup import measurements
from jax_npu.checkup.cases import CASES, PITFALLS, Case
from jax_npu.checkup.doctor import Findings
from jax_npu.checkup.forcing import forced, last_warning, one_line
from jax_npu.checkup.networks import NETWORKS
from jax_npu.runtime.device.opening import current_device
from jax_npu.runtime.guard.comparison import relative_error

_F32_TOLERANCE = 1e-4
_CALLS = 5
_NAME_WIDTH = 27
# A folder's name may have spaces, so a path ends only at a sign of prose: a file's suffix, a clause, or another path.
_PROSE = r"\.(?:bin|blob|dll|exe|jaxnpu|json|py|so[.\d]*|txt|xml)\W*\s|[,;] (?-i:[a-z])|\s['\"(]?[/\\]"
# This matches the folders of an absolute path, unless they are system folders.
_FOLDERS = re.compile(
    r"(?<![\w/\\.:])(?!/(?:dev|sys|lib|lib64|usr/lib|usr/lib64)/|[A-Z]:\\Windows\\)"
    rf"(?:[A-Z]:|~)?[/\\]+(?:(?:(?!{_PROSE})[^/\\\n:`])+[/\\]+)+",
    re.IGNORECASE,
)
# A user or host name that is one of these words is kept: it identifies nobody, and the report needs the word.
_OUR_WORDS = re.compile(
    "accel|compiler|cpu|dev|device|driver|emulator|host|intel|jax|lib|linux|npu|openvino|python|test|user|usr|vpu|zero",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Outcome:
    fault: str = ""
    figures: tuple[str, ...] = ("-",) * 4


def choose(ops: Sequence[str]) -> list[Case]:
    cases = [*CASES, *PITFALLS, *NETWORKS]
    valid = sorted({case.op for case in cases})
    if unknown := [op for op in ops if op not in valid]:
        raise config.OptionError(f"there is no case for {', '.join(map(repr, unknown))}: use {', '.join(valid)}")
    return [case for case in cases if case.op in ops or not ops]


def run(cases: Sequence[Case], findings: Findings, path: Path) -> bool:
    """Returns whether all cases passed. The report is written as they run, so it ends at a case that crashes."""
    with path.open("w", encoding="utf-8") as report:

        def say(text: str, end: str = "\n") -> None:
            for file in (None, report):
                print(text, end=end, file=file, flush=True)

        links = [replace(link, detail=anonymous(link.detail), fix=anonymous(link.fix)) for link in findings.links]
        say(f"{replace(findings, links=links)}\n")
        failures = _run_all(cases, say)
    print(f"The report, to attach to a bug, is in {path}.")
    return not failures


def _run_all(cases: Sequence[Case], say: Callable[..., None]) -> int:
    with forced():
        device = current_device()
    where = "NPU" if device.is_npu else "emulator"
    tolerance = config.TOLERANCE.default if device.is_half else _F32_TOLERANCE
    if not device.is_npu:
        say(f"This tests `{device.name}`, which runs on the CPU. No figure below says anything about an NPU.\n")
    say(f"{'Case':{_NAME_WIDTH}}{_row(('Error', 'First, ms', f'{where}, us', 'CPU, us'))}  Result")
    failures = 0
    for case in cases:
        say(f"{case.name:{_NAME_WIDTH}}", end="")
        try:
            outcome = compare(case, tolerance)
        except Exception as error:  # The other cases may still tell something.
            outcome = Outcome(one_line(error))
        failures += bool(outcome.fault)
        say(f"{_row(outcome.figures)}  {f'FAILED: {anonymous(outcome.fault)}' if outcome.fault else 'ok'}")
    say("")
    for name, function in measurements.OVERFLOWS.items():
        say(f"On the {where}, an overflow {name} {_measured(measurements.overflow, function)}")
    for name, rows in measurements.CALLS.items():
        say(f"On the {where}, a call with {name} {_measured(measurements.call_cost, rows)}")
    say(f"On the {where}, a wake from suspend {_measured(measurements.wake_cost, measurements.SUSPENDS_AFTER)}")
    for name, sizes in measurements.PERCEPTRONS.items() if device.is_npu else ():  # An emulator has no such settings.
        say(f"On the NPU, {name} {_measured(measurements.settings_cost, sizes)}")
    say(f"\n{len(cases) - failures} of {len(cases)} cases passed on the {where}, to an error of {tolerance:g}.")
    return failures


def compare(case: Case, tolerance: float) -> Outcome:
    weights, x = case.arguments()
    function = jax.jit(lambda w, x: case.function(w, x))  # A new function, so that it compiles with our options.
    on_cpu = jax.device_put((weights, x), jax.devices("cpu")[0])
    on_device = freeze(weights), jax.device_put(x, jax.devices("npu")[0])
    with forced() as warnings:
        plan = explain(function, *on_device).to_dict()
        before, start = stats(), time.perf_counter()
        actual = np.asarray(function(*on_device))
        first = time.perf_counter() - start
        # A case that falls back is not timed: the host answers it, and after three calls keeps its op.
        later = None if case.falls_back else measurements.seconds(function, *on_device, calls=_CALLS)
    grown = {name: count - before[name] for name, count in stats().items()}
    if case.falls_back:
        has_run = grown["region_calls"] > 0 and "the device failed" not in last_warning(warnings)
    else:
        has_run = grown["device_flops"] == (1 + _CALLS) * plan["total_flops"] > 0 and not grown["host_fallbacks"]
    if not has_run:
        return Outcome(f"it did not run on the device: {last_warning(warnings)}")
    for op in plan["host_ops"]:
        # A case may have a second op of its kind that only prepares an input.
        if op["op"] == case.op and "exact on the host" not in op["reason"]:
            return Outcome(f"its {case.op} did not run on the device: {op['reason']}")
    if len(plan["regions"]) > 1:
        return Outcome("an op between its dots did not run on the device")

    expected = np.asarray(function(*on_cpu))
    error = relative_error(actual, expected, 0 if actual.ndim > 1 else None)
    cpu = measurements.seconds(function, *on_cpu, calls=_CALLS)
    figures = f"{error:.1e}", f"{first * 1e3:.0f}", "-" if later is None else f"{later * 1e6:.0f}", f"{cpu * 1e6:.0f}"
    return Outcome("" if error <= tolerance else "the result is wrong", figures)


def _measured(measure: Callable[[Any], str], argument: Any) -> str:
    try:
        return anonymous(measure(argument))
    except Exception as error:
        return f"was not measured: {anonymous(one_line(error))}"


def _row(cells: Sequence[str]) -> str:
    return "".join(f"{cell:>14}" for cell in cells)


def anonymous(text: str) -> str:
    """Takes personal data out of text that is meant for a bug report."""
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(re.escape(home) + r"(?![^\s/\\'\")])", "~", text, flags=re.IGNORECASE)
    text = _FOLDERS.sub(".../", text)
    names = {platform.node(), platform.node().partition(".")[0], os.path.basename(home)}
    with suppress(KeyError, OSError, ImportError):  # A user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        if not _OUR_WORDS.fullmatch(name):
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text
