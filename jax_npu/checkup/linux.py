"""Checks the NPU's drivers on Linux. Names come from Intel's linux-npu-driver and the kernel's drivers/accel/ivpu."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jax_npu.checkup.link import Link, library, link
from jax_npu.runtime.device import hardware
from jax_npu.runtime.device.hardware import MODULE

_RELEASES = "from https://github.com/intel/linux-npu-driver/releases"
_COMPILER = ("libopenvino_intel_npu_compiler.so", "libopenvino_intel_npu_compiler_loader.so")
_NEEDED_FUNCTION = "zeCommandListHostSynchronize"
_OLDER_COMPILER = ("libnpu_driver_compiler.so",)


def links(npu: hardware.Npu, wheel: list[Path]) -> Iterator[Link]:
    """Checks each part of the driver stack. `wheel` has the folder of OpenVINO's libraries, if it is installed."""
    yield from _kernel(npu)
    yield _node(npu)
    folders = hardware.library_folders()
    yield _loader(folders)
    drivers = [[name] for name in hardware.USER_MODE_DRIVERS]
    yield library("user-mode driver", folders, drivers, f"install intel-level-zero-npu {_RELEASES}")
    yield library(
        "compiler",
        [*folders, *wheel],
        [_COMPILER, _OLDER_COMPILER],
        f"install intel-driver-compiler-npu, of the same release as the driver, {_RELEASES}",
    )


def _loader(folders: list[Path]) -> Link:
    """Checks the Level Zero loader. OpenVINO lists no NPU if the loader lacks a function, as Debian 12's does."""
    fix = "install the Level Zero loader: the package libze1 or level-zero"
    with suppress(OSError):
        if (file := _find(folders, hardware.LEVEL_ZERO)) and _NEEDED_FUNCTION.encode() not in file.read_bytes():
            newer = "install a newer loader, from https://github.com/oneapi-src/level-zero/releases"
            return Link("Level Zero", False, f"{file} is too old: it lacks {_NEEDED_FUNCTION}", newer)
    return library("Level Zero", folders, [[hardware.LEVEL_ZERO]], fix)


def _kernel(npu: hardware.Npu) -> Iterator[Link]:
    is_bound, release = hardware.has_driver(npu.location), platform.release()
    yield link(
        "kernel module",
        (is_bound or (hardware.ROOT / "sys/module" / MODULE).exists()) and f"{MODULE}, in Linux {release}",
        f"{MODULE} is not loaded",
        f"run `sudo modprobe {MODULE}`; if there is no such module, install a newer kernel",
    )
    name = f"intel/vpu/vpu_{npu.generation}_v*.bin"
    folders = [hardware.ROOT / "lib/firmware" / part for part in (f"updates/{release}", "updates", release, "")]
    # A container cannot see the firmware's file. But if the module drives the device, it has loaded the firmware.
    yield link(
        "firmware",
        _find(folders, name, f"{name}.zst", f"{name}.xz") or (is_bound and "loaded"),
        f"there is no /lib/firmware/{name}",
        f"install linux-firmware, or intel-fw-npu {_RELEASES}, and restart",
    )
    yield link(
        "kernel driver",
        is_bound and f"drives {npu.location}",
        f"{MODULE} has not taken the device",
        f"read `sudo dmesg | grep {MODULE}`: the kernel may be too old for this NPU, or for its firmware",
    )


def _node(npu: hardware.Npu) -> Link:
    if not (nodes := hardware.device_nodes(npu)):
        fix = "restart; to a container, pass `--device /dev/accel`"
        return Link("device node", False, f"the NPU has none in {hardware.ACCELERATORS}", fix)
    if node := next(filter(hardware.may_open, nodes), None):
        return Link("device node", True, str(node))
    node, group = nodes[0], _group(nodes[0])
    if group == "root" or node.stat().st_mode & 0o060 != 0o060:
        fix = f"run `sudo chown root:render {node}`, `sudo chmod g+rw {node}` and `sudo usermod -a -G render $USER`"
    else:
        fix = f"run `sudo usermod -a -G {group} $USER`"
    return Link("device node", False, f"this user may not open {node}", f"{fix}, and log in again")


def _group(node: Path) -> str:
    try:
        return node.group()
    except KeyError:  # In a container, the host's group has no name.
        return str(node.stat().st_gid)


def _find(folders: list[Path], *patterns: str) -> Path | None:
    """A file that matches a pattern, with symbolic links resolved, since the real file's name has the version."""
    for pattern in patterns:
        for folder in folders:
            with suppress(OSError):
                if files := [file for file in sorted(folder.glob(pattern)) if file.is_file()]:
                    return files[-1].resolve()
    return None
