"""Finds the NPU without loading OpenVINO, which every JAX program would otherwise pay for."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jax_npu import config

PCI_DEVICES = Path("/sys/bus/pci/devices")
ACCELERATORS = Path("/dev/accel")
MODULE = "intel_vpu"
WINDOWS_PCI = r"SYSTEM\CurrentControlSet\Enum\PCI"
_INTEL = 0x8086


@dataclass(frozen=True)
class Npu:
    processor: str
    platform: str = ""  # Its name for Intel's compiler.
    generation: str = "*"  # Its name in the firmware's file.
    location: str = ""  # Its folder in PCI_DEVICES, or its key in WINDOWS_PCI.

    @property
    def name(self) -> str:
        return f"Intel NPU {self.platform}".strip() + f" ({self.processor})"


# The ids are those of Linux's drivers/accel/ivpu/ivpu_drv.h.
NPUS = {
    0x7D1D: Npu("Meteor Lake", "3720", "37xx"),
    0xAD1D: Npu("Arrow Lake", "3720", "37xx"),
    0x643E: Npu("Lunar Lake", "4000", "40xx"),
    0xB03E: Npu("Panther Lake", "5010", "50xx"),
}
# These are used too, but no test compiles for them.
_KNOWN = NPUS | {0xFD3E: Npu("Wildcat Lake", generation="50xx"), 0xD71D: Npu("Nova Lake", generation="60xx")}


def find_npu() -> Npu | None:
    if sys.platform == "win32":
        for name in registry_keys(WINDOWS_PCI):
            for number, npu in _KNOWN.items():
                if f"VEN_{_INTEL:X}&DEV_{number:X}" in name.upper():
                    return replace(npu, location=name)
        return None
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            vendor, number = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
            if vendor == _INTEL and (number in _KNOWN or has_driver(device.name)):
                return replace(_KNOWN.get(number, Npu(f"device {number:#06x}")), location=device.name)
    return None


def registry_keys(path: str) -> list[str]:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return [winreg.EnumKey(key, i) for i in range(winreg.QueryInfoKey(key)[0])]
    return []


def has_driver(location: str) -> bool:
    return (PCI_DEVICES / location / "driver").resolve().name == MODULE


def device_nodes(npu: Npu) -> list[Path]:
    """Other accelerators share the folder, so the kernel is asked which node is the NPU's."""
    own = {entry.name for entry in (PCI_DEVICES / npu.location).glob("accel/accel*")}
    return sorted(node for node in ACCELERATORS.glob("accel*") if node.name in own or not own)


def may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def what_is_missing() -> str | None:
    """Why the NPU cannot be used, as far as that shows without OpenVINO. `jax-npu doctor` looks further."""
    if (npu := find_npu()) is None:
        return "this machine has no Intel NPU on its PCI bus"
    if sys.platform == "win32":
        return None
    if not (nodes := device_nodes(npu)):
        return f"the NPU has no node in {ACCELERATORS}: it needs the {MODULE} kernel module and its firmware"
    if not any(map(may_open, nodes)):
        return f"this user may not open {nodes[0]}: join the group `render`"
    return None


def device_kind() -> str:
    choice = config.DEVICE.get()
    missing = what_is_missing() if choice in ("auto", "npu") else None
    if missing and choice == "npu":
        raise RuntimeError(f"JAX_NPU_DEVICE=npu, but {missing}")
    if not missing and choice in ("auto", "npu") and (npu := find_npu()):
        return npu.name
    return "emulated NPU (OpenVINO's CPU device)"
