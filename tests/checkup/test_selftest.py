import getpass
import platform
from dataclasses import replace
from pathlib import Path

import pytest

from jax_npu import _plugin, cli, explain, freeze
from jax_npu.checkup import cases, doctor, measurements, selftest
from jax_npu.checkup.link import Link
from jax_npu.checkup.selftest import anonymous
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.runtime.device import compiling

pytestmark = pytest.mark.emulator
DOT = selftest.choose(["dot_general"])[0]
PITFALLS = {case.name: case for case in cases.PITFALLS}


@pytest.fixture
def command(monkeypatch, tmp_path):
    links = [Link("compiler", True, str(Path.home() / "secret project" / "libnpu.so"))]
    monkeypatch.setattr(doctor, "examine", lambda: doctor.Findings(links, "emulator"))
    monkeypatch.setattr(measurements, "CALLS", {"64 B": 1})
    monkeypatch.chdir(tmp_path)
    return lambda *words: cli.main(["selftest", *words])


def test_the_report(command, capsys):
    assert command("tanh") == 0
    report = Path("jax-npu-selftest.txt").read_text()
    assert capsys.readouterr().out.startswith(report)
    assert "1 of 1 cases passed on the emulator" in report and "NPU, us" not in report and "not measured" not in report
    assert report.count("is kept in a wider type") == 2 and "an overflow in a dot is kept" in report
    assert ".../libnpu.so" in report and "secret" not in report


def test_a_region_that_is_refused_is_no_pass(command, monkeypatch, capsys):
    def refuse(*args):
        raise Unsupported(f"cannot read {Path.home() / 'secret' / 'region.xml'}")

    monkeypatch.setattr(compiling, "compile_model", refuse)
    monkeypatch.setattr(measurements, "OVERFLOWS", {})
    assert command("tanh") == 1
    printed = capsys.readouterr().out
    assert "FAILED: it did not run on the device" in printed and "not measured" in printed and "secret" not in printed


def test_a_call_that_falls_back_is_no_pass():
    _plugin.inject_device_error(1)
    assert "injected device error" in selftest.compare(DOT, 0.02).fault


def test_a_wrong_result_is_not_repaired(monkeypatch):
    round_to_half = compiling.round_to_half

    def spoil(model, saturate):
        round_to_half(model, saturate)
        result = model.get_results()[0]
        result.input(0).replace_source_output(compiling.ov.opset13.abs(result.input_value(0)).output(0))

    monkeypatch.setattr(compiling, "round_to_half", spoil)
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    assert selftest.compare(DOT, 0.02).fault == "the result is wrong"


# Two rotary cases stand for all: between them they have each layout, and each order of each product and of the sum.
@pytest.mark.parametrize(
    "name",
    [*(case.name for case in PITFALLS.values() if case.op != "rotary"), "rotary-halves-cq+rs", "rotary-pairs-sr+qc"],
)
def test_a_device_that_keeps_the_meaning_passes(name, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    assert selftest.compare(PITFALLS[name], 0.02).fault == ""


@pytest.mark.parametrize("name", ["is_finite-nan", "is_finite-infinity"])
def test_a_device_that_loses_what_is_not_finite_fails(name, monkeypatch):
    round_to_half, opset = compiling.round_to_half, compiling.ov.opset13

    def spoil(model, saturate):
        round_to_half(model, saturate)
        for result in model.get_results():
            value, zero = result.input_value(0), opset.constant(0, result.get_element_type())
            result.input(0).replace_source_output(opset.select(opset.is_finite(value), value, zero).output(0))

    monkeypatch.setattr(compiling, "round_to_half", spoil)
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    assert selftest.compare(PITFALLS[name], 0.02).fault == "the result is wrong"


def test_an_op_between_two_regions_is_no_pass():
    case = replace(PITFALLS["rotary-halves-cq+rs"], function=lambda w, x: (x @ w).sort() @ w)
    assert selftest.compare(case, 0.02).fault == "an op between its dots did not run on the device"


@pytest.mark.parametrize("case", selftest.choose(["network"]), ids=lambda case: case.name)
def test_the_networks_are_wholly_for_the_device(case):
    weights, x = case.arguments()
    plan = explain(case.function, freeze(weights), x).to_dict()
    assert plan["offloaded_flops_fraction"] == 1 and len(plan["regions"]) == 1


@pytest.mark.parametrize("name, outcome", [("emulator-fp16", "infinity"), ("emulator-fp16-saturating", "saturates")])
def test_it_tells_how_a_device_overflows(name, outcome, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", name)
    assert all(outcome in measurements.overflow(function) for function in measurements.OVERFLOWS.values())


def test_bad_arguments(command, capsys):
    assert command("tanh", "conv") == 1
    assert "no case for 'conv': use abs, add, " in capsys.readouterr().err
    assert command("tanh", "--report", "absent/report.txt") == 1
    assert "absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, expected",
    [
        ("cannot open /home/Ann Lee/my work/a.xml: gone", "cannot open .../a.xml: gone"),
        (r"through 'C:\Users\Ann Lee\venv\python.exe'", "through '.../python.exe'"),
        (r"'C:\\Users\\ANNLEE~1\\x.bin'", "'.../x.bin'"),
        ("cannot open /tmp/a/x.xml, so use 1/2 or see docs/a.md", "cannot open .../x.xml, so use 1/2 or see docs/a.md"),
        ("/tmp/a/x, so use 1/2 of /tmp/b/y and '/tmp/c/z'", ".../x, so use 1/2 of .../y and '.../z'"),
        (r"D:\Lee, Ann\v1.2 (old)\x.dll failed (a/b)", ".../x.dll failed (a/b)"),
        ("ann on Anns-PC.example.org cannot", "<name> on <name> cannot"),
        *((text, text) for text in ("/usr/lib/libze_loader.so.1", "/dev/accel/accel0", "https://github.com/intel/x")),
    ],
)
def test_personal_data_is_removed(text, expected, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "anns-pc.example.org")
    assert anonymous(text) == expected


@pytest.mark.parametrize("name", ["npu", "Intel", "dev"])
def test_a_name_that_is_one_of_our_words_stays(name, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: name)
    text = "Intel NPU 4000, /dev/accel/accel0, /usr/lib/libze_intel_npu.so.1, intel-level-zero-npu"
    assert anonymous(text) == text
