"""Checks each link from the PCI bus to a JAX program. It imports neither JAX nor OpenVINO, which may be broken."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_npu import config
from jax_npu.checkup import linux, trial, windows
from jax_npu.checkup.link import Link, link
from jax_npu.runtime.device import hardware

_SECONDS = 180
# The steps of trial.py, in order, each with the advice to give if it fails.
_STEPS = {
    "JAX": "run `pip install --force-reinstall jax`",
    "OpenVINO": "run `pip install --force-reinstall openvino`",
    "plugin": "reinstall jax-npu beside a JAX that it supports; JAX_PLATFORMS, if it is set, must include npu",
    "device": "install the latest NPU driver and OpenVINO",
    "test program": "install the latest NPU driver, with its compiler; if it still fails, report a bug",
}
_EXIT_FIX = "install the latest NPU driver and OpenVINO; if it still fails, report a bug"
_VERDICTS = {
    "npu": "Programs will run on the NPU.",
    "emulator": "Programs will run on the emulator (OpenVINO's CPU device), not on an NPU.",
    "host": "Programs will run, but wholly on the CPU: the device takes no region.",
    None: "JAX cannot use the device at all.",
}


@dataclass(frozen=True)
class Findings:
    links: list[Link]
    runs_on: str | None  # A key of _VERDICTS.

    @property
    def exits_badly(self) -> bool:
        return any(link.name == "exit" for link in self.links)

    @property
    def first_missing(self) -> Link | None:
        """The first link that failed. If the test program ran on the NPU, only a bad exit counts as a failure."""
        missing = (link for link in self.links if not link.ok and (self.runs_on != "npu" or link.name == "exit"))
        is_seen = Link("device", True, "npu") in self.links  # OpenVINO may see an NPU whose bus a container hides.
        return next((link for link in missing if not (is_seen and link.name == "PCI device")), None)

    def to_dict(self) -> dict[str, Any]:
        first = self.first_missing
        return {"system": _system(), **asdict(self), "first_missing": first and first.name}

    def __str__(self) -> str:
        rows = [f"{'ok' if link.ok else 'MISSING':8} {link.name:17} {link.detail}" for link in self.links]
        lines = [_system(), "", *rows, ""]
        if first := self.first_missing:
            lines.append(f"The first missing link: {first.name}. To fix it, {first.fix}.")
            # List software faults too: the emulator needs no driver, so a missing driver does not explain them.
            faults = [link for link in self.links if not link.ok and link.name in ("options", *_STEPS, "exit")]
            label, shown = ("Also missing", faults) if self.runs_on else ("What stops JAX", faults[:1])
            lines += [f"{label}: {link.name}. To fix it, {link.fix}." for link in shown if link is not first]
        return "\n".join([*lines, _VERDICTS[self.runs_on]])


def examine() -> Findings:
    drivers, options = list(_drivers()), list(_bad_options())
    passed, error = _run_trial()
    software, runs_on = _software(passed, error, has_drivers=all(link.ok for link in drivers))
    if runs_on and error:
        software.append(Link("exit", False, error, _EXIT_FIX))
    return Findings([*drivers, *options, *software], runs_on)


def _system() -> str:
    version = "(not installed)"
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("jax-npu")
    return f"jax-npu {version}, Python {platform.python_version()}, {platform.system()} {platform.release()}"


def _drivers() -> Iterator[Link]:
    npu = hardware.find_npu()
    yield link(
        "PCI device",
        npu and npu.name,
        "there is no Intel NPU on the PCI bus",
        "use a Core Ultra processor, with its NPU enabled in the BIOS, outside WSL and virtual machines",
    )
    if npu:
        wheel = []
        with suppress(metadata.PackageNotFoundError):
            wheel.append(Path(str(metadata.distribution("openvino").locate_file("openvino/libs"))))
        yield from (windows if sys.platform == "win32" else linux).links(npu, wheel)


def _bad_options() -> Iterator[Link]:
    for option in config.OPTIONS:
        try:
            option.get()
        except config.OptionError as error:
            yield Link("options", False, str(error), f"correct or unset {option.variable}")


def _run_trial() -> tuple[list[str], str]:
    """Returns what each step that passed found, and what went wrong after them, if anything did."""
    command = [sys.executable, "-P", "-m", trial.__name__]
    environment = os.environ | {"PYTHONIOENCODING": "ascii:backslashreplace"}
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_SECONDS)
        last_words = done.stderr.decode("ascii", "ignore").strip().splitlines()[-1:]
        output, ending = done.stdout, ": ".join([f"Python crashed, with status {done.returncode}", *last_words])
        is_clean = done.returncode == 0
    except subprocess.TimeoutExpired as expired:
        output, ending, is_clean = expired.stdout or b"", f"it hung for {_SECONDS} s", False
    lines = output.decode("ascii", "ignore").splitlines()
    passed, failed = (
        [line.removeprefix(mark) for line in lines if line.startswith(mark)] for mark in (trial.PASSED, trial.FAILED)
    )
    if is_clean and len(passed) == len(_STEPS):
        return passed, ""
    return passed, failed[0] if failed else ending


def _software(passed: list[str], error: str, has_drivers: bool) -> tuple[list[Link], str | None]:
    found = dict(zip(_STEPS, passed, strict=False))
    links = {name: Link(name, True, detail) for name, detail in found.items()}
    if step := next((name for name in _STEPS if name not in found), None):
        needs_npu = "JAX_NPU_DEVICE=npu, but" in error
        fix = "mend the NPU's drivers, or unset JAX_NPU_DEVICE to use the emulator" if needs_npu else _STEPS[step]
        fix = "correct or unset JAX_NPU_PROPERTIES" if "JAX_NPU_PROPERTIES" in error else fix
        return [*links.values(), Link(step, False, error, fix)], None

    is_real = found["device"] == "npu"
    if not is_real and has_drivers:
        if (choice := config.DEVICE.get()) == "auto":
            links["device"] = Link("device", False, "OpenVINO does not see the NPU", _STEPS["device"])
        else:
            links["device"] = Link("device", False, f"JAX_NPU_DEVICE is {choice}", "unset JAX_NPU_DEVICE")
    if warning := found["test program"]:
        fix = "correct or unset JAX_NPU_COMPILER" if config.COMPILER.get() else _STEPS["test program"]
        links["test program"] = Link("test program", False, warning, fix)
        return [*links.values()], "host"
    links["test program"] = Link("test program", True, "a matrix product compiled and ran")
    return [*links.values()], "npu" if is_real else "emulator"
