"""Real language and speech models stay on the device. `make test-models` runs all their layers and words."""

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jax_npu
from jax_npu.runtime.guard.comparison import relative_error
from models import llama, whisper
from support import WHOLE_MODELS, assert_a_cache_hit_is_exact, counting, normal, on_cpu, on_npu, with_few_words

CHAT = "<|im_start|>user\nTell me a long story about a lighthouse keeper.<|im_end|>\n<|im_start|>assistant\n"

pytestmark = pytest.mark.usefixtures("cost_model")


def first_layers(params, count):
    return params if WHOLE_MODELS else params | {"layers": {str(i): params["layers"][str(i)] for i in range(count)}}


@pytest.fixture(scope="module")
def smollm():
    prompt = Tokenizer.from_file(hf_hub_download(llama.NAME, "tokenizer.json")).encode(CHAT).ids
    params = first_layers(llama.load(), 2)
    params["embed_tokens"], prompt = with_few_words(params["embed_tokens"], [prompt])
    return params, prompt


@pytest.mark.parametrize("batched", [True, False])
def test_whispers_encoder(batched, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    params, frames = first_layers(whisper.load(), 2), 3000 if WHOLE_MODELS else 600
    encode = whisper.encode if batched else lambda params, mel: whisper.encode(params, mel)[0]
    mel = normal(1, 80, frames, scale=0.3)
    mel[..., frames // 4 :] = -0.7  # A few tokens of such silence are off by 4%, and the whole by 0.3%.
    placed = on_npu((params, mel))
    with counting() as grown:
        actual = jax.jit(encode)(*placed)
    assert (grown["host_checks"], grown["host_fallbacks"], caplog.messages) == (1, 0, [])
    assert grown["device_flops"] >= 0.99 * jax_npu.explain(encode, *placed).to_dict()["total_flops"]
    assert relative_error(np.asarray(actual), np.asarray(on_cpu(encode, params, mel))) < 0.01


def chat(step, params, prompt, tokens):
    """Yields the logits of each token, and what `stats()` counted for it."""
    cache, ids, position = on_npu(llama.empty_cache(params, 128)), prompt, 0
    for _ in range(tokens):
        with counting() as grown:
            logits, cache = step(params, cache, ids, position)
        yield np.asarray(logits, np.float32), grown
        ids, position = np.asarray(logits).argmax(-1)[None].astype(np.int32), position + ids.shape[1]


@pytest.mark.parametrize("compress", [None, "int4"])
def test_smollm_in_bf16_is_one_launch_a_token(smollm, compress, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    params, prompt = smollm
    placed = jax_npu.freeze(params, compress) if compress else on_npu(params)
    logits, counts = zip(*chat(jax.jit(llama.step, donate_argnums=1), placed, prompt, 12), strict=True)
    assert [(grown["region_calls"], grown["host_fallbacks"]) for grown in counts] == [(1, 0)] * 12
    assert [grown["device_compiles"] for grown in counts] == [1, 1] + [0] * 10
    if not compress:
        in_f32 = jax.tree.map(lambda x: x.astype(np.float32), params)
        assert relative_error(logits[0], np.asarray(on_cpu(llama.logits, in_f32, prompt))[:, -1]) < 0.02


@pytest.mark.emulator
@pytest.mark.parametrize("prompt_length", [1, None], ids=["from-an-empty-cache", "after-a-prompt"])
def test_a_chat_is_rarely_checked(smollm, prompt_length, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    params, prompt = smollm
    calls = chat(jax.jit(llama.step, donate_argnums=1), on_npu(params), prompt[:, :prompt_length], 100)
    first, *later = (grown for _, grown in calls)
    assert all(grown["device_flops"] for grown in (first, *later))
    assert first["host_checks"] == 1 and sum(grown["host_checks"] for grown in later) <= 3


@pytest.mark.parametrize("tokens", [1, 8])
def test_smollm_from_the_cache(smollm, tokens, cache_folder):
    params, prompt = smollm
    cache = jax.tree.map(lambda x: normal(*x.shape).astype(x.dtype), llama.empty_cache(params, 64))
    assert_a_cache_hit_is_exact(llama.step, *on_npu((params, cache, prompt[:, :tokens], 40)))


def test_whisper_from_the_cache(cache_folder):
    assert_a_cache_hit_is_exact(whisper.encode, *on_npu((first_layers(whisper.load(), 1), normal(1, 80, 200))))
