"""The NPU's drivers on Windows, where one package holds them all, and the firmware."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jax_npu.checkup.link import Link, link
from jax_npu.runtime import hardware

_CLASSES = r"SYSTEM\CurrentControlSet\Control\Class"
_DISABLED = 1  # CONFIGFLAG_DISABLED
_INSTALL = "install Intel's NPU driver, from Windows Update or https://www.intel.com/content/www/us/en/download/794734"


def links(npu: hardware.Npu, wheel: list[Path]) -> Iterator[Link]:
    """`wheel` has the folder of OpenVINO's libraries."""
    yield _driver(npu)
    system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    packages = sorted(system.glob("DriverStore/FileRepository/*"))
    for name, folders, files in (
        ("Level Zero", [system], ["ze_loader.dll"]),
        ("user-mode driver", packages, ["npu_level_zero_umd.dll"]),
        ("compiler", [*wheel, *packages], ["openvino_intel_npu_compiler.dll", "npu_driver_compiler.dll"]),
    ):
        found = next(filter(os.path.isfile, (folder / file for folder in folders for file in files)), None)
        yield link(name, found, f"there is no {' or '.join(files)}", _INSTALL)


def _driver(npu: hardware.Npu) -> Link:
    device = rf"{hardware.WINDOWS_PCI}\{npu.location}"
    for instance in hardware.registry_keys(device):
        if (_value(rf"{device}\{instance}", "ConfigFlags") or 0) & _DISABLED:
            return Link("kernel driver", False, "the device is disabled", "enable the NPU in Device Manager")
        if driver := _value(rf"{device}\{instance}", "Driver"):
            version = _value(rf"{_CLASSES}\{driver}", "DriverVersion")
            return Link("kernel driver", True, f"version {version or 'unknown'}")
    return Link("kernel driver", False, "the device has no driver", _INSTALL)


def _value(path: str, name: str) -> Any:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return winreg.QueryValueEx(key, name)[0]
    return None
