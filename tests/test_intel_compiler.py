"""There is no NPU to test on. That Intel's own compiler takes our regions is the nearest thing."""

import subprocess

import jax
import pytest

from models import resnet
from support import normal, on_npu

COMPILE = """
import sys, openvino
config = {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": sys.argv[2], "LOG_LEVEL": "LOG_INFO"}
print("blob bytes:", len(openvino.Core().compile_model(sys.argv[1], "NPU", config).export_model().getvalue()))
"""


@pytest.mark.parametrize("platform", ["3720", "4000", "5010"])
def test_it_accepts_resnet18(platform, intel_compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    jax.jit(resnet.resnet18)(*on_npu((resnet.load(), normal(1, 3, 224, 224))))
    (xml,) = tmp_path.glob("*.xml")
    command = [intel_compiler, "-c", COMPILE, str(xml), platform]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
    print([line for line in output.splitlines() if "Estimated" in line])
    assert int(output.rpartition("blob bytes:")[2].split()[0]) > 20e6
