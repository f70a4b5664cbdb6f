"""Finds the NPU without loading OpenVINO, which every JAX program would otherwise pay for."""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jax_npu import config

ROOT = Path("/")
PCI_DEVICES = Path("/sys/bus/pci/devices")
ACCELERATORS = Path("/dev/accel")
MODULE = "intel_vpu"
WINDOWS_PCI = r"SYSTEM\CurrentControlSet\Enum\PCI"
LEVEL_ZERO = "libze_loader.so.1"
USER_MODE_DRIVERS = ("libze_intel_npu.so.1", "libze_intel_vpu.so.1")  # Releases before 1.16 use the second.
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib", "usr/local/lib64")
_EMULATED = "emulated NPU (OpenVINO's CPU device)"
_INTEL = 0x8086


@dataclass(frozen=True)
class Npu:
    processor: str
    platform: str = ""  # Its name for Intel's compiler.
    generation: str = "*"  # Its name in the firmware's file.
    location: str = ""  # Its folder in PCI_DEVICES, or its instance's key in WINDOWS_PCI.
    problem: int = 0  # On Windows, the code that Device Manager shows if it does not work.

    @property
    def name(self) -> str:
        return f"Intel NPU {self.platform}".strip() + f" ({self.processor})"


# The ids are those of Linux's drivers/accel/ivpu/ivpu_drv.h.
NPUS = {
    0x7D1D: Npu("Meteor Lake", "3720", "37xx"),
    0xAD1D: Npu("Arrow Lake", "3720", "37xx"),
    0x643E: Npu("Lunar Lake", "4000", "40xx"),
    0xB03E: Npu("Panther Lake", "5010", "50xx"),
    0xFD3E: Npu("Wildcat Lake", "5020", "50xx"),
    0xD71D: Npu("Nova Lake", "6010", "60xx"),
}


def find_npu() -> Npu | None:
    if sys.platform == "win32":
        return _find_on_windows()
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            vendor, number = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
            if vendor == _INTEL and (number in NPUS or has_driver(device.name)):
                return replace(NPUS.get(number, Npu(f"device {number:#06x}")), location=device.name)
    return None


def _find_on_windows() -> Npu | None:
    for name in _registry_keys(WINDOWS_PCI):
        for number, npu in NPUS.items():
            if f"VEN_{_INTEL:X}&DEV_{number:X}" in name.upper():
                for instance in _registry_keys(rf"{WINDOWS_PCI}\{name}"):
                    if (problem := _problem_of(rf"PCI\{name}\{instance}")) is not None:
                        return replace(npu, location=rf"{name}\{instance}", problem=problem)
    return None


def _problem_of(instance: str) -> int | None:
    """The device's problem code, or None if it is absent. The registry also lists NPUs removed or off in the BIOS."""
    if sys.platform == "win32":
        manager = ctypes.WinDLL("cfgmgr32")
        node, status, problem = (ctypes.c_ulong() for _ in range(3))
        if manager.CM_Locate_DevNodeW(ctypes.pointer(node), instance, 0) == 0:
            manager.CM_Get_DevNode_Status(ctypes.pointer(status), ctypes.pointer(problem), node, 0)
            return problem.value
    return None


def _registry_keys(path: str) -> list[str]:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return [winreg.EnumKey(key, i) for i in range(winreg.QueryInfoKey(key)[0])]
    return []


def has_driver(location: str) -> bool:
    return (PCI_DEVICES / location / "driver").resolve().name == MODULE


def device_nodes(npu: Npu) -> list[Path]:
    """The NPU's nodes in /dev/accel. Other accelerators share that folder, so the kernel is asked which they are."""
    own = {entry.name for entry in (PCI_DEVICES / npu.location).glob("accel/accel*")}
    return sorted(node for node in ACCELERATORS.glob("accel*") if node.name in own or not own)


def may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def library_folders() -> list[Path]:
    folders = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    for file in sorted(ROOT.glob("etc/ld.so.conf.d/*.conf")):
        with suppress(OSError, ValueError):
            folders += [ROOT / line.strip("/ ") for line in file.read_text().splitlines() if line.startswith("/")]
    return [*folders, *(ROOT / folder for folder in _LIBRARY_FOLDERS)]


def _has_library(*names: str) -> bool:
    if any(os.path.isfile(folder / name) for folder in library_folders() for name in names):
        return True
    for name in names:  # The linker may know of other folders. It is asked last, since it runs the library's code.
        with suppress(OSError):
            ctypes.CDLL(name)
            return True
    return False


def what_is_missing() -> str | None:
    """A likely reason why OpenVINO sees no NPU. It never rules the NPU out. `jax-npu doctor` looks further."""
    if (npu := find_npu()) is None:
        return "this machine has no Intel NPU on its PCI bus"
    if sys.platform == "win32":
        return f"the NPU is disabled or has no working driver (code {npu.problem})" if npu.problem else None
    if not (nodes := device_nodes(npu)):
        return f"the NPU has no node in {ACCELERATORS}: it needs the {MODULE} kernel module and its firmware"
    if not any(map(may_open, nodes)):
        return f"this user may not open {nodes[0]} (`jax-npu doctor` has the fix)"
    if not _has_library(LEVEL_ZERO):
        return f"the Level Zero loader, {LEVEL_ZERO}, is not installed"
    if not (os.environ.get("ZE_ENABLE_ALT_DRIVERS") or _has_library(*USER_MODE_DRIVERS)):
        return f"the NPU's user-mode driver, {USER_MODE_DRIVERS[0]}, is not installed"
    return None


def device_kind() -> str:
    """Describes the device without loading OpenVINO, which makes the real choice when the first region compiles."""
    if config.DEVICE.get() not in ("auto", "npu"):
        return _EMULATED
    if not what_is_missing() and (npu := find_npu()):
        return npu.name
    if config.DEVICE.get() == "npu":
        return "Intel NPU"
    windows = Path(os.environ.get("SYSTEMROOT", ""), "System32", "ze_loader.dll")
    loaders = [windows] if sys.platform == "win32" else [folder / LEVEL_ZERO for folder in library_folders()]
    return f"Intel NPU if OpenVINO finds one, else {_EMULATED}" if any(map(os.path.isfile, loaders)) else _EMULATED
