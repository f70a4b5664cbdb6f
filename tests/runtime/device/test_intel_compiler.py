"""There is no NPU to test on. That Intel's own compiler takes our regions is the nearest thing."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.runtime.device.worker import CompilerError
from jax_npu.target import PLATFORMS
from models import minilm, resnet
from support import check, counting, into_a_dot, normal, on_npu


@pytest.fixture
def real_compiler(intel_compiler, monkeypatch):
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)


def test_it_accepts_resnet18_for_every_platform(real_compiler, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    with counting() as grown:
        jax.jit(resnet.resnet18)(*on_npu((resnet.load(), normal(1, 3, 224, 224))))
    assert grown["region_calls"] == 1, caplog.text  # So it has passed the compiler for 4000.
    (xml,) = tmp_path.glob("*.xml")
    assert estimate_ir(xml, "3720") > estimate_ir(xml, "5010") > 0


def test_it_accepts_a_bf16_model(real_compiler):
    def block(params, x):
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ params["up"])
        heads = (hidden @ params["down"]).reshape(1, 16, 4, 16)
        return x + jax.nn.dot_product_attention(heads, *jnp.split(heads, 2, 2), is_causal=True).reshape(x.shape)

    args = {"up": normal(64, 128, scale=0.1), "down": normal(128, 64, scale=0.1)}, normal(16, 64)
    check(block, *jax.tree.map(lambda x: x.astype(jnp.bfloat16), args), tolerance=2e-2)


@pytest.mark.parametrize(("tokens", "positions", "platform"), [(128, 0, "4000"), (8, 64, "3720"), (64, 512, "4000")])
def test_it_accepts_eight_groups_of_four_heads(real_compiler, tokens, positions, platform):
    def attend(params, x, cache, at):
        q, *rows = ((x @ params[name]).reshape(1, tokens, -1, 64) for name in "qkv")
        if positions:
            rows = [jax.lax.dynamic_update_slice_in_dim(*pair, at, 1) for pair in zip(cache, rows, strict=True)]
        mask = jnp.arange(positions or tokens) <= at + jnp.arange(tokens)[:, None]
        return jax.nn.dot_product_attention(q, *rows, mask=mask[None, None]), rows

    params = {name: normal(64, heads * 64) for name, heads in zip("qkv", (32, 8, 8), strict=True)}
    arguments = on_npu((params, normal(1, tokens, 64), [normal(1, positions, 8, 64)] * 2, 0))
    (microseconds,) = jax_npu.explain(attend, *arguments).estimate(platform).values()
    assert microseconds > 0


def tuned(params, image, keep):
    """A network to which each tuning rule applies."""
    x = jax.nn.relu(jax.lax.conv(image, params["first"], (2, 2), "SAME"))
    pooled = jax.lax.conv(x[:, :, :7, :7], params["last"], (1, 1), "SAME").mean((2, 3))
    q, k, v = jnp.split((x[:, :16, :8].reshape(1, 512, 16) @ params["qkv"] + params["bias"]), 3, -1)
    heads = (y.reshape(1, 512, 2, 128) for y in (q, k, v))
    return into_a_dot(pooled), jax.nn.dot_product_attention(*heads, mask=keep[:, None, None])


# Platform 3720 gets every rule, and its compiler refuses the most.
@pytest.mark.parametrize("platform", PLATFORMS if os.environ.get("JAX_NPU_TEST_WHOLE_MODELS") else ["3720"])
def test_it_accepts_the_tuned_forms(real_compiler, platform, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)
    shapes = {"first": (64, 3, 7, 7), "last": (16, 64, 1, 1), "qkv": (16, 768), "bias": (768,)}
    params = jax_npu.freeze({name: normal(*shape, scale=0.1) for name, shape in shapes.items()})
    report = jax_npu.explain(tuned, params, normal(1, 3, 128, 128), np.ones((1, 512), bool))
    (region,) = report.to_dict()["regions"]
    counts = [region["ops"][name] for name in ("convolution", "matmul", "concat", "reduce_mean")]
    assert counts == [3, 4, 3, 2 if platform == "3720" else 1]
    assert report.estimate(platform)[region["name"]] > 0


def test_a_zero_size_tensor_ends_only_the_worker(real_compiler, tmp_path):
    x = opset.parameter([0, 16], ov.Type.f32)
    model = ov.Model([opset.matmul(x, normal(16, 16), False, False)], [x])
    ov.serialize(model, tmp_path / "empty.xml", tmp_path / "empty.bin")
    with pytest.raises(CompilerError, match=r"crashed|refused") as failure:
        estimate_ir(tmp_path / "empty.xml", "4000")
    print(failure.value)


def minilm_at_128_tokens():
    ids = np.ones((1, 128), np.int32)
    return minilm.embed, minilm.load(), ids, ids


@pytest.mark.parametrize(
    ("model", "ceiling"),
    [(lambda: (resnet.resnet18, resnet.load(), normal(1, 3, 224, 224)), 600), (minilm_at_128_tokens, 1215)],
    ids=["resnet18", "minilm"],
)
def test_the_estimate_for_lunar_lake_is_under_its_ceiling(model, ceiling, real_compiler, cost_model):
    """In microseconds. An estimate is the same on every run of one release of the compiler, and that is pinned."""
    report = jax_npu.explain(*model())
    assert report.to_dict()["offloaded_flops_fraction"] > 0.999  # Work left on the host would lower the estimate.
    (microseconds,) = report.estimate("4000").values()
    print(f"estimated: {microseconds} us")
    assert 0 < microseconds <= ceiling


def test_the_estimate_of_a_token_through_resident_int8_layers(real_compiler, monkeypatch):
    """In microseconds, for Lunar Lake. The weights' bytes alone take 78."""

    def mlps(layers, x):
        for gate, up, down in layers:
            x += (jax.nn.silu(x @ gate) * (x @ up)) @ down
        return into_a_dot(x)

    monkeypatch.setattr("jax_npu.runtime.execution.binding.LARGE_MODEL_BYTES", 0)
    shapes = (576, 1536), (576, 1536), (1536, 576)
    layers = jax_npu.freeze([[normal(*shape, scale=0.02) for shape in shapes] for _ in range(2)], "int8")
    report = jax_npu.explain(mlps, layers, normal(1, 1, 576))
    assert report.to_dict()["offloaded_flops_fraction"] == 1
    (microseconds,) = report.estimate("4000").values()
    assert 78 < microseconds <= 127


def test_an_estimate_is_of_the_graph_that_its_platform_would_get(monkeypatch):
    def count_means(model, platform, properties):
        return sum(op.get_type_name() == "ReduceMean" for op in model.get_ops())

    monkeypatch.setattr("jax_npu.runtime.device.intel_compiler.estimate", count_means)
    arguments = normal(1, 8, 7, 7), normal(8, 8, 1, 1)
    report = jax_npu.explain(lambda x, w: into_a_dot(jax.lax.conv(x, w, (1, 1), "SAME").mean((2, 3))), *arguments)
    assert [sum(report.estimate(platform).values()) for platform in ("3720", "4000")] == [2, 1]


@pytest.mark.parametrize("function", [jnp.dot, jnp.add], ids=["a-region", "no-region"])
def test_an_unknown_platform_is_told_the_known_ones(function):
    with pytest.raises(ValueError, match=r"'4001' is not an NPU platform.*3720.*4000.*5010"):
        jax_npu.explain(function, normal(16, 16), normal(16, 16)).estimate("4001")


def test_an_estimate_without_a_compiler_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_COMPILER", (tmp_path / "absent").as_posix())
    with pytest.raises(RuntimeError, match=r"compiler is not available.*set JAX_NPU_COMPILER"):
        jax_npu.explain(jnp.dot, normal(16, 16), normal(16, 16)).estimate("4000")
