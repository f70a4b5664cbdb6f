"""LoRA on SmolLM2 in bf16 trains on a half-precision device as it does on the CPU.

A few layers and words are used, or all of them under `make test-models`. The largest activations come only deeper in.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jax_npu
from models import llama
from models.common import in_order, linear, split_heads
from support import WHOLE_MODELS, counting, normal, on_npu, with_few_words

LAYERS = 30 if WHOLE_MODELS else 2
RANK, STEPS = 8, 8
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk, trimmed the wick, "
    "and wrote in his log the name of each ship that passed the northern rocks."
)
OPTIMISER = optax.adam(1e-3)


def new_adapter(weight, seed):
    outputs, inputs = weight.shape
    return {"down": normal(inputs, RANK, seed=seed, scale=inputs**-0.5), "up": np.zeros((RANK, outputs), np.float32)}


def project(layer, adapters, name, x):
    y = linear(layer["self_attn"][name], x)
    if name in adapters:
        y += (2 * (x @ adapters[name]["down"]) @ adapters[name]["up"]).astype(y.dtype)
    return split_heads(y)


def loss(adapters, params, ids):
    x, positions = params["embed_tokens"]["weight"][ids[:, :-1]], jnp.arange(ids.shape[1] - 1)
    for layer, own in zip(in_order(params["layers"]), adapters, strict=True):
        h = llama.rms_norm(layer["input_layernorm"], x)
        q, k, v = (project(layer, own, name, h) for name in ("q_proj", "k_proj", "v_proj"))
        attended = jax.nn.dot_product_attention(
            llama.rotate(q, positions), llama.rotate(k, positions), v, is_causal=True
        )
        x = llama.after_attention(layer, x, attended)
    logits = llama.unembed(params, x).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def step(params, adapters, state, ids):
    value, gradients = jax.value_and_grad(loss)(adapters, params, ids)
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(adapters, updates), state, value


def train(params, adapters, state, ids):
    jitted, losses = jax.jit(step), []
    for _ in range(STEPS):
        adapters, state, value = jitted(params, adapters, state, ids)
        losses.append(float(value))
    return losses


def test_the_loss_falls_as_on_the_cpu(monkeypatch, cost_model):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    params = llama.load()
    params["layers"] = {str(index): params["layers"][str(index)] for index in range(LAYERS)}
    adapters = [
        {name: new_adapter(layer["self_attn"][name]["weight"], seed) for name in ("q_proj", "v_proj")}
        for seed, layer in enumerate(in_order(params["layers"]))
    ]
    ids = Tokenizer.from_file(hf_hub_download(llama.NAME, "tokenizer.json")).encode(TEXT).ids
    params["embed_tokens"], ids = with_few_words(params["embed_tokens"], [ids])
    arguments = params, adapters, OPTIMISER.init(adapters), ids

    placed = on_npu(arguments)
    assert jax_npu.explain(step, *placed).to_dict()["offloaded_flops_fraction"] >= 0.9
    with counting() as grown:
        actual = train(*placed)
    assert grown["host_fallbacks"] == 0
    assert 1 <= grown["device_compiles"] <= 2

    expected = train(*jax.device_put(arguments, jax.devices("cpu")[0]))
    fall = expected[0] - expected[-1]
    assert fall > 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.1 * fall)
