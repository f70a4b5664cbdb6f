"""Real weights in half precision: right, and still on the device. `make test-models` runs them whole."""

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jax_npu
from models import gpt2, minilm, resnet, t5
from support import (
    WHOLE_MODELS,
    assert_a_cache_hit_is_exact,
    assert_close,
    counting,
    normal,
    on_cpu,
    on_npu,
    with_few_words,
)

TEXTS = ["Half precision fails quietly in real models, and so every region is checked against the host.", "A cat."]


def padded_batch(name, length=32):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    encodings = tokenizer.encode_batch(TEXTS)
    return np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])


def for_text(function, params, embedding, ids, *mask):
    """The function and its arguments. `embedding` is the part of `params` that has a row for each word."""
    few, ids = with_few_words(embedding, ids)
    embedding.update(few)
    return function, params, ids, *mask


MODELS = {
    "resnet18": lambda: (resnet.resnet18, resnet.load(), normal(1, 3, 224, 224)),
    "minilm": lambda: for_text(
        minilm.embed, p := minilm.load(), p["embeddings"]["word_embeddings"], *padded_batch(minilm.NAME)
    ),
    "distilgpt2": lambda: for_text(gpt2.logits, p := gpt2.load(), p["wte"], padded_batch(gpt2.NAME)[0][:1, :16]),
    "flan-t5": lambda: for_text(t5.encode, p := t5.load(), p["shared"], *padded_batch(t5.NAME)),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_half_precision(name, cost_model, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, *args = MODELS[name]()
    jitted, placed = jax.jit(function), on_npu(args)
    jitted(*placed)
    with counting() as grown:
        actual = jitted(*placed)
    plan = jax_npu.explain(jitted, *placed).to_dict()
    assert (len(plan["regions"]), caplog.messages) == (1, [])
    assert grown["device_flops"] >= 0.99 * plan["total_flops"]
    expected = on_cpu(function, *args)
    assert_close(actual, expected, 2e-2)


def two_layers_of(params):
    """Cuts a transformer's stack of equal layers to its first two."""
    if not isinstance(params, dict) or WHOLE_MODELS:
        return params
    return {
        name: {index: part[index] for index in "01"} if name in ("block", "h", "layer") else two_layers_of(part)
        for name, part in params.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_from_the_cache(name, cost_model, cache_folder):
    function, params, *inputs = MODELS[name]()
    assert_a_cache_hit_is_exact(function, *on_npu((two_layers_of(params), *inputs)))
