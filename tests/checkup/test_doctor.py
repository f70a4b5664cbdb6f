"""Machines are played by file trees and a fake registry, with each link missing in turn."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jax_npu import cli
from jax_npu.checkup import doctor, linux, trial, windows
from jax_npu.runtime.device import hardware, opening
from jax_npu.target import PLATFORMS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the fake machines have symbolic links")

PCI, LIB = "sys/bus/pci/devices/0000:00:0b.0", "usr/lib/x86_64-linux-gnu"
LINUX = {
    "PCI device": f"{PCI}/vendor",
    "kernel module": "sys/module/intel_vpu",
    "firmware": "lib/firmware/intel/vpu/vpu_40xx_v1.bin.zst",
    "kernel driver": f"{PCI}/driver",
    "device node": "dev/accel/accel1",
    "Level Zero": f"{LIB}/libze_loader.so.1",
    "user-mode driver": f"{LIB}/libze_intel_npu.so.1",
    "compiler": f"{LIB}/libnpu_driver_compiler.so",
}
# Another NPU's firmware and another accelerator's node must not count.
OTHERS = f"{PCI}/accel/accel1", "dev/accel/accel0", "lib/firmware/intel/vpu/vpu_37xx_v1.bin"
PACKAGE = "System32/DriverStore/FileRepository/npu.inf_amd64_0123"
WINDOWS = {
    "Level Zero": "System32/ze_loader.dll",
    "user-mode driver": f"{PACKAGE}/npu_level_zero_umd.dll",
    "compiler": f"{PACKAGE}/npu_driver_compiler.dll",
}
PROBLEMS = {"kernel driver": 28, "disabled": 22, "cannot start": 10}  # Device Manager's codes.


def create(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def examine(monkeypatch, capsys):
    """Runs the command, with a trial that ends on the given device. Returns the status and the JSON."""

    def run(device, *flags, warning=""):
        monkeypatch.setattr(doctor, "_run_trial", lambda: (["1", "2", "kind", device, warning], ""))
        return cli.main(["doctor", "--json", *flags]), json.loads(capsys.readouterr().out)

    monkeypatch.setenv("JAX_NPU_DEVICE", "auto")
    return run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    create(tmp_path, *OTHERS, *(name for link, name in LINUX.items() if link != "kernel driver"))
    (tmp_path / PCI / "driver").symlink_to(tmp_path / LINUX["kernel module"])
    (tmp_path / LINUX["Level Zero"]).write_text("zeCommandListHostSynchronize")
    (tmp_path / PCI / "vendor").write_text("0x8086\n")
    (tmp_path / PCI / "device").write_text("0x643e\n")
    monkeypatch.setattr(hardware, "PCI_DEVICES", (tmp_path / PCI).parent)
    monkeypatch.setattr(hardware, "ACCELERATORS", tmp_path / "dev/accel")
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(hardware, "ctypes", SimpleNamespace(CDLL=lambda name: (tmp_path / "rpath" / name).stat()))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    return tmp_path


def missing(report):
    return [link["name"] for link in report["links"] if not link["ok"]]


def test_a_whole_machine(machine, examine):
    status, report = examine("npu", "--require-npu")
    assert (status, report["runs_on"], missing(report)) == (0, "npu", [])
    assert hardware.device_kind() == "Intel NPU 4000 (Lunar Lake)"


@pytest.mark.parametrize(
    "number, name, firmware",
    [("0xfd3e", "5020 (Wildcat Lake)", "vpu_50xx"), ("0xd71d", "6010 (Nova Lake)", "vpu_60xx")],
)
def test_the_newest_npus_and_their_firmware(number, name, firmware, machine, examine):
    (machine / PCI / "device").write_text(number)
    create(machine, f"lib/firmware/intel/vpu/{firmware}_v1.bin")
    details = {link["name"]: link["detail"] for link in examine("npu")[1]["links"]}
    assert details["PCI device"] == f"Intel NPU {name}" and firmware in details["firmware"]


def test_each_platform_has_a_pci_id():
    assert {npu.platform for npu in hardware.NPUS.values()} == set(PLATFORMS)


@pytest.mark.parametrize("link", ["PCI device", "device node", "Level Zero", "user-mode driver"])
def test_the_device_kind_names_no_npu_that_cannot_be_used(link, machine, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "auto")
    (machine / LINUX[link]).unlink()
    assert "emulated" in hardware.device_kind()


def test_a_loader_that_is_too_old(machine, examine):
    (machine / LINUX["Level Zero"]).write_text("zeInit")
    report = examine("emulator")[1]
    assert report["first_missing"] == "Level Zero" and "newer loader" in str(report)


def test_libraries_that_only_the_linker_finds(machine):
    (machine / LIB).rename(machine / "rpath")
    assert hardware.what_is_missing() is None


@pytest.mark.parametrize("link", LINUX)
def test_it_names_the_missing_link(link, machine, examine):
    (machine / LINUX[link]).unlink()
    if link in ("kernel module", "firmware"):  # The kernel then leaves the device alone.
        (machine / LINUX["kernel driver"]).unlink()
    status, report = examine("emulator")
    assert (status, report["first_missing"], report["runs_on"]) == (0, link, "emulator")
    assert examine("emulator", "--require-npu")[0] == 1


@pytest.mark.parametrize(
    "group, mode, fix", [("video", 0o660, "-G video"), ("render", 0o600, "g+rw"), ("root", 0o660, "chown")]
)
def test_a_node_that_may_not_be_opened(group, mode, fix, machine, examine, monkeypatch):
    (machine / LINUX["device node"]).chmod(mode)
    monkeypatch.setattr(hardware, "may_open", lambda node: node.name == "accel0")
    monkeypatch.setattr(linux, "_group", lambda node: group)
    assert fix in next(link["fix"] for link in examine("emulator")[1]["links"] if not link["ok"])
    assert "may not open" in hardware.what_is_missing() and "render" not in hardware.what_is_missing()


def test_a_container_with_newer_libraries_elsewhere(machine, examine, monkeypatch):
    shutil.rmtree(machine / "lib")
    shutil.rmtree(machine / LIB)
    create(machine, "a/libze_loader.so.1", "b/libze_intel_npu.so.1", "b/libopenvino_intel_npu_compiler.so")
    (machine / "a/libze_loader.so.1").write_text("zeCommandListHostSynchronize")
    create(machine, "etc/ld.so.conf.d/npu.conf")
    (machine / "etc/ld.so.conf.d/npu.conf").write_text("# The NPU\n/b\n")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine / "a"))
    assert missing(examine("npu")[1]) == ["compiler"]
    create(machine, "b/libopenvino_intel_npu_compiler_loader.so")
    assert missing(examine("npu")[1]) == []


def test_the_trial_outweighs_the_files(machine, examine):
    assert examine("emulator")[1]["first_missing"] == "device"
    status, report = examine("npu", "--require-npu", warning="no compiler")
    assert (status, report["first_missing"], report["runs_on"]) == (1, "test program", "host")
    shutil.rmtree(machine / LIB)
    assert examine("npu")[1]["first_missing"] is None


@pytest.mark.parametrize("link", [None, "PCI device", "gone", *PROBLEMS, *WINDOWS])
def test_windows(link, tmp_path, examine, monkeypatch):
    name = "VEN_8086&DEV_7E4C" if link == "PCI device" else "VEN_8086&DEV_7D1D&SUBSYS_0&REV_04"
    device = rf"{hardware.WINDOWS_PCI}\{name}"
    keys = {hardware.WINDOWS_PCI: ["VEN_10DE&DEV_7D1D", name], device: ["2&0", "3&0"]}
    values = {
        (rf"{device}\3&0", "Driver"): None if link == "kernel driver" else r"{class}\0000",
        (rf"{windows._CLASSES}\{{class}}\0000", "DriverVersion"): "32.0",
    }

    def query(key, name):
        if values.get((key, name)) is None:
            raise FileNotFoundError
        return values[key, name], 0

    def status(flags, problem, node, _):
        problem.contents.value = PROBLEMS.get(link, 0)

    present = None if link == "gone" else rf"PCI\{name}\3&0"
    manager = SimpleNamespace(
        CM_Locate_DevNodeW=lambda node, instance, _: instance != present, CM_Get_DevNode_Status=status
    )
    monkeypatch.setattr(hardware.ctypes, "WinDLL", lambda name: manager, raising=False)
    registry = SimpleNamespace(
        HKEY_LOCAL_MACHINE=0,
        OpenKey=lambda root, path: contextlib.nullcontext(path),
        QueryInfoKey=lambda key: (len(keys[key]),),
        EnumKey=lambda key, index: keys[key][index],
        QueryValueEx=query,
    )
    monkeypatch.setitem(sys.modules, "winreg", registry)
    for module in (doctor, hardware, windows):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    create(tmp_path, *(file for owner, file in WINDOWS.items() if owner != link))
    report = examine("emulator" if link else "npu")[1]
    assert report["first_missing"] == (
        "kernel driver" if link in PROBLEMS else "PCI device" if link == "gone" else link
    )
    assert ("emulated" in hardware.device_kind()) == (link not in (None, *WINDOWS))
    assert link or report["links"][1]["detail"] == "version 32.0"


@pytest.mark.parametrize(
    "broken, code, says",
    [
        ("jax", "raise ImportError('no AVX')", "JAX ImportError: no AVX"),
        ("jax", "import os; os._exit(9)", "JAX Python crashed, with status 9"),
        ("openvino", "raise OSError('bad ELF')", "OpenVINO OSError: bad ELF"),
    ],
)
def test_it_survives_broken_libraries_and_options(broken, code, says, tmp_path):
    for name, text in ({"jax": "__version__ = 1", "jaxlib": "__version__ = 1", "numpy": ""} | {broken: code}).items():
        (tmp_path / f"{name}.py").write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-c", "from jax_npu.cli import main; raise SystemExit(main(['doctor']))"]
    environment = os.environ | {"PYTHONPATH": path, "JAX_NPU_BIND": "frozn"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    printed = " ".join(result.stdout.split())
    assert f"MISSING {says}" in printed and "use auto or frozen" in printed and "cannot use the device" in printed


def test_the_fix_for_the_host_is_printed_beside_a_missing_driver(machine, monkeypatch):
    (machine / LINUX["Level Zero"]).unlink()
    monkeypatch.setenv("JAX_NPU_COMPILER", "/nonexistent")
    monkeypatch.setattr(doctor, "_run_trial", lambda: (["1", "2", "kind", "emulator", "no compiler"], ""))
    printed = str(doctor.examine())
    assert "install the Level Zero loader" in printed and "correct or unset JAX_NPU_COMPILER" in printed


@pytest.mark.parametrize("hangs, says", [(False, "crashed, with status -11"), (True, "it hung")])
def test_a_bad_exit_after_the_last_step(hangs, says, machine, monkeypatch, capsys):
    output = "".join(f"{trial.PASSED}{detail}\n" for detail in ("1", "2", "kind", "npu", "")).encode()

    def run(command, timeout, **options):
        if hangs:
            raise subprocess.TimeoutExpired(command, timeout, output)
        return subprocess.CompletedProcess(command, -11, output, b"")

    monkeypatch.setattr(subprocess, "run", run)
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert says in printed and "first missing link: exit" in printed and "will run on the NPU" in printed


def test_the_real_trial():
    findings = doctor.examine()
    assert findings.runs_on == os.environ["JAX_NPU_DEVICE"] and not findings.exits_badly


def test_the_suite_refuses_to_pretend_that_it_has_an_npu(request, monkeypatch):

    (conftest,) = (p for p in request.config.pluginmanager.get_plugins() if hasattr(p, "require_an_npu"))
    monkeypatch.setattr(hardware, "find_npu", lambda: None)
    monkeypatch.setattr(opening, "_opened", opening._Opened())
    monkeypatch.setattr(opening, "_open_npu", lambda properties: None)
    monkeypatch.setenv("JAX_NPU_DEVICE", "npu")
    with pytest.raises(pytest.UsageError, match="no Intel NPU"):
        conftest.require_an_npu()
