"""Data in uint8 or int8 crosses to the device as its bytes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.execution import binding
from support import (
    PORT_BYTES,
    TOLERANCE,
    assert_a_cache_hit_is_exact,
    assert_close,
    check,
    counting,
    normal,
    on_cpu,
    on_npu,
)

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
PARAMS = {"first": normal(3, 3, 3, 8, scale=0.2), "last": normal(3, 3, 8, 3, scale=0.1)}


def frame(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, dtype)


def network(params, x):
    def layer(x, kernel):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel.astype(x.dtype), (1, 1), "SAME", dimension_numbers=numbers)

    return layer(jax.nn.relu(layer(x.reshape(-1, *x.shape[-3:]), params["first"])), params["last"])


def region_of(function, *args):
    (region,) = jax_npu.explain(function, *args).to_dict()["regions"]
    return region


def assert_it_crosses_as_bytes(function, u, share=1, tolerance=TOLERANCE):
    params, jitted = on_npu(PARAMS), jax.jit(function)
    assert region_of(function, params, u)["input_bytes"] == share * u.nbytes
    jitted(params, u)
    with counting() as grown:
        actual = jitted(params, ~u)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert_close(actual, on_cpu(function, PARAMS, ~u), tolerance)
    return grown["bytes_copied"] - share * u.nbytes, actual


# Each has the share of the frame that is read.
SPELLINGS = {
    "converted": (lambda u: u.astype(jnp.float32) / 255, 1),
    "promoted": (lambda u: u / 255.0, 1),
    "standardised": (lambda u: (u - MEAN) / STD, 1),
    "a whole mean": (lambda u: (u - MEAN.astype(np.int32)) / STD, 1),
    "by way of int32": (lambda u: u.astype(jnp.int32) / 255, 1),
    "wrapped around": (lambda u: (u - 100) / 255, 1),
    "sliced": (lambda u: u[::2, 4:12] / 255, 1 / 4),
    "flipped": (lambda u: u[..., ::-1] / 255, 1),
    "transposed": (lambda u: u.swapaxes(0, 1) / 255, 1),
    "a batch of one": (lambda u: (u / 127.5 - 1)[None], 1),
    "converted twice": (lambda u: u / 255 * (u.astype(jnp.float16) / 256), 1),
    "resized": (lambda u: jax.image.resize(u / 255, (8, 8, 3), "bilinear"), 1),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, np.uint8) for name in SPELLINGS), ("converted", np.int8), ("a whole mean", np.int8)]
)
def test_any_spelling(name, dtype):
    prepare, share = SPELLINGS[name]
    rest, result = assert_it_crosses_as_bytes(lambda p, u: network(p, prepare(u)), frame(12, 16, 3, dtype=dtype), share)
    assert rest == PORT_BYTES * result.size


@pytest.mark.parametrize("device", ["emulator-fp16", "emulator-fp16-saturating"])
@pytest.mark.parametrize(("floats", "dtype"), [(jnp.float32, np.int8), (jnp.bfloat16, np.uint8)])
def test_a_batch_in_half_precision(device, floats, dtype, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", device)
    u = frame(2, 8, 8, 3, dtype=dtype)
    rest, result = assert_it_crosses_as_bytes(lambda p, u: network(p, u.astype(floats) / 255), u, tolerance=2e-2)
    assert rest == 2 * result.size


def test_a_frame_that_the_host_needs_as_floats_too(monkeypatch):
    def denoise(params, u):
        x = (u / 255 - 0.5).swapaxes(1, 2)
        return x + network(params, x)

    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    assert_it_crosses_as_bytes(denoise, frame(1, 8, 12, 3))


def test_frames_in_a_loop():
    def video(params, frames):
        return lax.map(lambda u: network(params, u / 255), frames)

    frames = frame(3, 8, 8, 3)
    assert region_of(video, PARAMS, frames)["input_bytes"] == frames[0].nbytes
    check(video, PARAMS, frames)


def test_a_training_step(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    gradient, u = jax.grad(lambda p, u: jnp.mean(jnp.tanh(network(p, u / 255)) ** 2)), frame(2, 8, 8, 3)
    weights_and_seed = sum(w.nbytes for w in PARAMS.values()) + 4
    assert region_of(gradient, PARAMS, u)["input_bytes"] == u.nbytes + weights_and_seed
    check(gradient, PARAMS, u, tolerance=2e-2)


def test_bytes_that_seed_a_backward_pass_are_scaled_with_it(monkeypatch):
    def pull_back(w, x, u):
        return jax.vjp(lambda x: jnp.tanh(x @ w), x)[1](u.astype(jnp.float32))

    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    check(pull_back, normal(16, 16, scale=0.2), normal(4, 16), frame(4, 16), tolerance=5e-3)


@pytest.mark.parametrize("shape", [(2, 4, 16), (8, 16)])
def test_a_brighter_frame_is_checked_again_and_an_overflow_gets_the_hosts_answer(shape, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16-saturating")
    function, w = jax.jit(lambda w, u: ((u * 1000.0) @ w) @ w), on_npu(np.eye(16, dtype=np.float32) / 64)
    bright = frame(*shape)
    for u, checks, fallbacks in ((bright // 8, 1, 0), (~bright // 8, 0, 0), (bright // 2, 1, 1)):
        with counting() as grown:
            assert_close(function(w, u), np.float32(u * (1000 / 64**2)), 2e-3)
        assert (grown["region_calls"], grown["host_checks"], grown["host_fallbacks"]) == (1, checks, fallbacks)


@pytest.mark.parametrize(
    ("function", "floats"),
    [(lambda w, u, mean: (u - mean) @ w, 16 * 16), (lambda w, u, _: (u / 255)[:2] @ w, 2 * 16)],
    ids=["a mean that is data", "a crop"],
)
def test_floats_that_the_host_computes_cross_as_floats(function, floats):
    u, w = frame(16, 16), normal(16, 16)
    mean = np.float32(u + normal(16, 16, scale=0.01))
    assert region_of(function, w, u, mean)["input_bytes"] == 4 * floats
    check(function, w, u, mean)


@pytest.mark.emulator
@pytest.mark.parametrize("compress", [None, "int8"])
def test_only_weights_make_a_model_count_as_quantised(compress, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    jax.jit(lambda w, u: (u / 255) @ w)(jax_npu.freeze(normal(64, 64), compress), frame(4, 64))
    (settings,), (model,) = tmp_path.glob("*.json"), tmp_path.glob("*.xml")
    assert 'element_type="u8"' in model.read_text()
    assert ("NPU_COMPILER_DYNAMIC_QUANTIZATION" in json.loads(settings.read_text())["properties"]) == bool(compress)


@pytest.mark.emulator
@pytest.mark.parametrize("platform", ["3720", "4000", "5010"])
def test_intels_compiler_adds_little_for_the_conversion(platform, intel_compiler, monkeypatch):
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    w, u = jax_npu.freeze(normal(784, 512), "int8"), frame(128, 784)
    reports = (jax_npu.explain(lambda w, x: (x / 255) @ w, w, x) for x in (u, np.float32(u)))
    as_bytes, as_floats = (report.estimate(platform)["region_0"] for report in reports)
    assert as_bytes < as_floats + 10  # In microseconds. Taking the frame for a quantised tensor would add 26 on 4000.


def test_a_cached_plan_takes_bytes_too(cache_folder, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    assert_a_cache_hit_is_exact(lambda p, u: network(p, u / 128), on_npu(PARAMS), frame(8, 8, 3, dtype=np.int8))


def test_a_calibrated_function():
    u = frame(2, 8, 8, 3)
    function = jax_npu.quantize(lambda p, u: network(p, u / 255), PARAMS, [u])
    with counting() as grown:
        actual = function(~u)
    assert (grown["bytes_copied"], grown["host_fallbacks"]) == (u.nbytes + PORT_BYTES * actual.size, 0)
    assert_close(actual, on_cpu(network, PARAMS, np.float32(~u / 255)), 0.05)
