import json

import jax
import jax.numpy as jnp
import pytest

from jax_npu.compiler.plan.pipeline import passes
from jax_npu.target import Target
from support import normal, on_npu

pytestmark = pytest.mark.emulator


@pytest.fixture
def dumped(monkeypatch, tmp_path):
    def run():
        monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
        jax.jit(lambda x, w: jnp.maximum(x @ w, 0))(*on_npu((normal(4, 8), normal(8, 16)))).block_until_ready()
        return {path.name.partition(".")[2]: path for path in tmp_path.iterdir()}

    return run


def test_a_model_comes_with_its_graph(dumped, monkeypatch):
    monkeypatch.delenv("JAX_NPU_DEBUG")
    files = dumped()
    assert set(files) == {"xml", "bin", "json", "txt"}
    assert files["txt"].read_text().splitlines()[1:] == [
        "%1 = resident strides=(1, 16) : f32[16,8]",
        "%2 = matmul %0 %1 swapped=(False, True) : f32[4,16]",
        "%3 = relu %2 : f32[4,16]",
    ]
    assert "f16" in (xml := files["xml"].read_text()) and "f32" not in xml.lower().replace("fp32", "f32")


def test_a_developer_sees_the_graph_after_each_pass(dumped):
    sections = dict(part.split("\n", 1) for part in dumped()["passes.txt"].read_text().split("# after ")[1:])
    assert list(sections) == ["lower", *(name for name, _ in passes(Target()))]
    assert "maximum" in sections["lower"] and "relu" in sections["find-activations"]
    assert sections["find-attention"].strip() == "unchanged"


@pytest.mark.parametrize(("typed", "platform"), [("", "4000"), ("3720", "3720"), (" '5010' ", "5010")])
def test_a_model_comes_with_the_compilers_settings(dumped, monkeypatch, typed, platform):
    monkeypatch.setenv("JAX_NPU_PLATFORM", typed)
    monkeypatch.setenv("JAX_NPU_PROPERTIES", "NPU_TURBO=YES")
    properties = {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform, "NPU_TURBO": "YES"}
    assert json.loads(dumped()["json"].read_text()) == {"platform": platform, "properties": properties}
