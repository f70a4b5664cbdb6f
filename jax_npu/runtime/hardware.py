"""Finds the NPU without loading OpenVINO, which every JAX program would otherwise pay for."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jax_npu import config

PCI_DEVICES = Path("/sys/bus/pci/devices")
ACCELERATORS = Path("/dev/accel")
_INTEL = 0x8086


@dataclass(frozen=True)
class Npu:
    processor: str
    platform: str  # Its name for Intel's compiler.


NPUS = {
    0x7D1D: Npu("Meteor Lake", "3720"),
    0xAD1D: Npu("Arrow Lake", "3720"),
    0x643E: Npu("Lunar Lake", "4000"),
    0xB03E: Npu("Panther Lake", "5010"),
}


def find_npu() -> Npu | None:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Enum\PCI") as key:
            names = " ".join(winreg.EnumKey(key, i) for i in range(winreg.QueryInfoKey(key)[0])).upper()
            return next((npu for number, npu in NPUS.items() if f"VEN_{_INTEL:X}&DEV_{number:X}" in names), None)
        return None
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            vendor, number = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
            if vendor == _INTEL and (number in NPUS or (device / "driver").resolve().name == "intel_vpu"):
                return NPUS.get(number, Npu(f"device {number:#06x}", "unknown"))
    return None


def what_is_missing() -> str | None:
    """Why the NPU cannot be used, as far as that shows without OpenVINO."""
    if find_npu() is None:
        return "this machine has no Intel NPU on its PCI bus"
    if sys.platform == "win32":
        return None
    if not (nodes := sorted(ACCELERATORS.glob("accel*"))):
        return f"there is no {ACCELERATORS}/accel0: the NPU needs the intel_vpu kernel module and its firmware"
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return f"this user may not open {nodes[0]}: join the group `render`"
    return None


def device_kind() -> str:
    choice = config.DEVICE.get()
    missing = what_is_missing() if choice in ("auto", "npu") else None
    if missing and choice == "npu":
        raise RuntimeError(f"JAX_NPU_DEVICE=npu, but {missing}")
    if not missing and choice in ("auto", "npu") and (npu := find_npu()):
        return f"Intel NPU {npu.platform} ({npu.processor})"
    return "emulated NPU (OpenVINO's CPU device)"
