"""Real models take any length through `bucket`. `make test-models` runs all their layers, at ten lengths."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
import sound
from jax_npu.runtime.guard.comparison import relative_error
from models import minilm, wav2vec2
from support import WHOLE_MODELS, check, counting, normal, on_cpu, on_npu, with_few_words

pytestmark = pytest.mark.usefixtures("cost_model")


@pytest.fixture(params=["emulator", "emulator-fp16"] if WHOLE_MODELS else ["emulator-fp16"])
def tolerance(request, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", request.param)
    return 1e-3 if request.param == "emulator" else 2e-2


def assert_each_is_one_launch_and_unpadded(function, shapes, sizes, params, inputs, tolerance):
    bucketed, placed = jax_npu.bucket(function, shapes, sizes), on_npu(params)
    with counting() as grown:
        results = [bucketed(placed, *each) for each in inputs]
    assert (grown["region_calls"], grown["host_fallbacks"]) == (len(inputs), 0)
    assert grown["device_compiles"] <= len(sizes["t"])
    for result, each in zip(results, inputs, strict=True):
        assert relative_error(np.asarray(result), np.asarray(on_cpu(function, params, *each))) < tolerance


def test_minilm(tolerance):
    params, lengths = minilm.load(), (3, 17, 32, 33, 64, 100, 128, 129, 300, 512) if WHOLE_MODELS else (17, 29)
    tables, words = params["embeddings"], np.random.default_rng(0).integers(1000, 20_000, (1, max(lengths)))
    tables["word_embeddings"], ids = with_few_words(tables["word_embeddings"], words)
    if not WHOLE_MODELS:
        params["encoder"]["layer"] = {"0": params["encoder"]["layer"]["0"]}
    inputs = [(ids[:, :n], np.ones((1, n), np.int32)) for n in lengths]
    sizes = {"t": (32, 128, 512)}
    assert_each_is_one_launch_and_unpadded(minilm.embed, (None, "1, t", "1, t"), sizes, params, inputs, tolerance)


def speech(path):
    words = "The keeper of the lighthouse went up every evening, and lit the lamp before the boats came home. "
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, 2 * words], check=True)
    return sound.read(path)[0][None]


def test_wav2vec2(tolerance, tmp_path):
    params = wav2vec2.load()
    if WHOLE_MODELS:
        talk, sizes = speech(str(tmp_path / "talk.wav")), {"t": (40_000, 80_000, 120_000, 160_000)}
        inputs = [(talk[:, : seconds * (wav2vec2.SAMPLE_RATE - 7)],) for seconds in range(1, 11)]
    else:
        params["encoder"]["layers"] = {"0": params["encoder"]["layers"]["0"]}
        inputs, sizes = [(normal(1, 5001),)], {"t": (8000,)}
    assert_each_is_one_launch_and_unpadded(wav2vec2.logits, (None, "1, t"), sizes, params, inputs, tolerance)


def test_a_norm_and_attention_over_the_axis_stay_in_one_region(monkeypatch):
    monkeypatch.setenv("JAX_NPU_MIN_REGION_FLOPS", "0")

    def model(w, x):
        heads = wav2vec2.over_time((x @ w).mT, 1e-5).mT.reshape(1, -1, 2, 16)
        return jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape) @ w

    w, x = normal(32, 32, scale=0.2), normal(1, 21, 32)
    bucketed = jax_npu.bucket(model, (None, "1, t, _"), {"t": (32,)})
    with counting() as grown:
        result = bucketed(on_npu(w), x)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert relative_error(np.asarray(result), np.asarray(on_cpu(model, w, x))) < 1e-2


@pytest.mark.parametrize("count", [8, 0])
def test_a_variance_whose_count_is_known_only_at_run_time(count, monkeypatch):
    monkeypatch.setenv("JAX_NPU_MIN_REGION_FLOPS", "0")

    def model(w, x, count):
        return jnp.where(count > 0, jnp.square(x @ w) / 8, jnp.nan) @ w

    check(model, normal(8, 8), normal(8, 8), np.int32(count), fallbacks=int(not count))
