"""Dense layers whose weights have four bits, in the forms that Intel's compiler is quick with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.runtime.execution import binding
from support import assert_a_cache_hit_is_exact, assert_close, check, counting, normal, on_cpu, on_npu


@pytest.fixture(params=["constant", "resident"])
def place(request, monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0 if request.param == "resident" else np.inf)
    return request.param


def quantised(groups, group, outputs, dtype):
    random, limits = np.random.default_rng(0), jnp.iinfo(dtype)
    levels = random.integers(limits.min, limits.max + 1, (groups, group, outputs), np.int8).astype(dtype)
    zero = random.integers(limits.min + 6, limits.max - 5, (groups, 1, outputs), np.int8)
    return {"levels": levels, "zero": zero, "scale": random.uniform(0.005, 0.02, zero.shape).astype(np.float32)}


def symmetric(p, x):
    return x @ (p["levels"].astype(jnp.float32) * p["scale"]).reshape(x.shape[-1], -1)


def shifted(p, x):
    return x @ ((p["levels"].astype(jnp.float32) - p["zero"]) * p["scale"]).reshape(x.shape[-1], -1)


@pytest.mark.parametrize(
    ("layer", "dtype", "groups", "rows", "outputs", "images"),
    [
        (symmetric, jnp.int4, 16, (1, 1), 48, 1),
        (shifted, jnp.uint4, 29, (3, 1), 32, 3),  # 16, 12 and 1 pixels, since 13 make no window that the NPU has.
        (shifted, jnp.int4, 6, (1, 9), 32, 0),
        (symmetric, jnp.uint4, 6, (1,), 33, 0),
    ],
)
def test_few_rows_take_the_pixel_form(layer, dtype, groups, rows, outputs, images, place, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    check(layer, quantised(groups, 32, outputs, dtype), normal(*rows, 32 * groups), host_ops=[])
    (model,) = (path.read_text() for path in tmp_path.glob("*.xml"))
    assert model.count('type="GroupConvolution"') == images
    assert 'element_type="i4"' in model
    if place == "resident":  # Intel's compiler may never finish with a zero point, and is slow with constant scales.
        assert 'type="Subtract"' not in model
        assert f'shape="{outputs},{groups},1" element_type="f16"' in model


@pytest.mark.parametrize("rows", [1, 16])
def test_sums_of_groups_keep_their_range_and_digits_in_f16(rows, monkeypatch):
    """Before its scale, the outlier's product is beyond f16. And with uint4 as it is, x's mean would swamp the rest."""
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16-saturating")
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    params, function, positive = quantised(16, 128, 32, jnp.uint4), jax.jit(shifted), np.abs(normal(rows, 2048))
    for x in positive, np.where(np.arange(2048) == 5, np.float32(30000), positive):
        with counting() as grown:
            actual = function(*on_npu((params, x)))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert_close(actual, on_cpu(shifted, params, x), 2e-3)


@pytest.mark.parametrize("compress", ["int4", "nf4"])
def test_a_token_and_a_prompt_get_the_same_weights(compress, place, cache_folder):
    weights, x = jax_npu.freeze(normal(256, 64, scale=0.05), compress), normal(16, 256)

    def layer(w, x):
        return x @ w

    token = assert_a_cache_hit_is_exact(layer, weights, x[:1])
    assert_close(token, np.asarray(jax.jit(layer)(weights, x))[:1], 2e-3)
    assert 0.05 < np.std(token - x[:1] @ np.asarray(weights)) / np.std(token) < 0.15


def test_four_bits_pay_in_intels_estimate(intel_compiler, monkeypatch):
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    weights = normal(8192, 2048, scale=0.02)

    def estimate(compress):
        report = jax_npu.explain(lambda w, x: x @ w.T, jax_npu.freeze(weights, compress), normal(1, 2048))
        return sum(report.estimate("5010").values())

    int8, int4, nf4 = map(estimate, ("int8", "int4", "nf4"))
    assert nf4 < int4 < 0.75 * int8
