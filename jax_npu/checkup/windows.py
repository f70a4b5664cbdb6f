"""Checks the NPU's drivers on Windows, where one package holds them all and the firmware."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jax_npu.checkup.link import Link, library
from jax_npu.runtime.device import hardware

_CLASSES = r"SYSTEM\CurrentControlSet\Control\Class"
_DISABLED = 22  # CM_PROB_DISABLED
_COMPILER = ("openvino_intel_npu_compiler.dll", "openvino_intel_npu_compiler_loader.dll")
_OLDER_COMPILER = ("npu_driver_compiler.dll",)
_INSTALL = "install Intel's NPU driver, from Windows Update or https://www.intel.com/content/www/us/en/download/794734"


def links(npu: hardware.Npu, wheel: list[Path]) -> Iterator[Link]:
    """Checks each part of the driver stack. `wheel` has the folder of OpenVINO's libraries, if it is installed."""
    yield _driver(npu)
    system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    packages = sorted(system.glob("DriverStore/FileRepository/*"))
    yield library("Level Zero", [system], [["ze_loader.dll"]], _INSTALL)
    yield library("user-mode driver", packages, [["npu_level_zero_umd.dll"]], _INSTALL)
    yield library("compiler", [*wheel, *packages], [_COMPILER, _OLDER_COMPILER], _INSTALL)


def _driver(npu: hardware.Npu) -> Link:
    if npu.problem == _DISABLED:
        return Link("kernel driver", False, "the device is disabled", "enable the NPU in Device Manager")
    if not (driver := _value(rf"{hardware.WINDOWS_PCI}\{npu.location}", "Driver")):
        return Link("kernel driver", False, "the device has no driver", _INSTALL)
    if npu.problem:
        return Link("kernel driver", False, f"it fails, with Device Manager's code {npu.problem}", _INSTALL)
    version = _value(rf"{_CLASSES}\{driver}", "DriverVersion")
    return Link("kernel driver", True, f"version {version or 'unknown'}")


def _value(path: str, name: str) -> Any:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return winreg.QueryValueEx(key, name)[0]
    return None
