"""There is no NPU to test on. That Intel's own compiler takes our regions is the nearest thing."""

import jax
import jax.numpy as jnp
import pytest

from jax_npu.compiler.openvino_import import opset, ov
from jax_npu.runtime.intel_compiler import estimate_ir
from jax_npu.runtime.worker import CompilerError
from models import resnet
from support import check, counting, normal, on_npu


@pytest.fixture(autouse=True)
def real_compiler(intel_compiler, monkeypatch):
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)


def test_it_accepts_resnet18_for_every_platform(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    with counting() as grown:
        jax.jit(resnet.resnet18)(*on_npu((resnet.load(), normal(1, 3, 224, 224))))
    assert grown["region_calls"] == 1, caplog.text  # So it has passed the compiler for 4000.
    (xml,) = tmp_path.glob("*.xml")
    assert estimate_ir(xml, "3720") > estimate_ir(xml, "5010") > 0


def test_it_accepts_a_bf16_model():
    def block(params, x):
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ params["up"])
        return x + jax.nn.softmax(hidden @ params["down"])

    args = {"up": normal(64, 128, scale=0.1), "down": normal(128, 64, scale=0.1)}, normal(16, 64)
    check(block, *jax.tree.map(lambda x: x.astype(jnp.bfloat16), args), tolerance=2e-2)


def test_a_zero_size_tensor_ends_only_the_worker(tmp_path):
    x = opset.parameter([0, 16], ov.Type.f32)
    model = ov.Model([opset.matmul(x, normal(16, 16), False, False)], [x])
    ov.serialize(model, tmp_path / "empty.xml", tmp_path / "empty.bin")
    with pytest.raises(CompilerError, match=r"crashed|refused") as failure:
        estimate_ir(tmp_path / "empty.xml", "4000")
    print(failure.value)
