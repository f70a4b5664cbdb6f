"""What compression costs SmolLM2 in perplexity, beside what NNCF's own int4 costs it by Intel's route."""

from pydoc_data.topics import topics

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import harness
import intel_route
import jax_npu
from jax_npu.runtime.quantise.exact import run_in_f32
from workloads import Twin, in_f32, llama

TOKENS = 1024
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"  # It has the same tokenizer.


def english() -> np.ndarray:
    """Prose from Python's language reference, so the figures change a little with Python's version."""
    text = " ".join((topics["objects"] + topics["naming"]).split())
    tokenizer = Tokenizer.from_file(hf_hub_download(llama.NAME, "tokenizer.json"))
    return np.array([tokenizer.encode(text).ids[:TOKENS]], np.int32)


def perplexity_of(logits: np.ndarray, ids: np.ndarray) -> float:
    with jax.default_device(jax.devices("cpu")[0]):
        chances = np.asarray(jax.nn.log_softmax(logits[0, :-1]))
    return float(np.exp(-np.take_along_axis(chances, ids[0, 1:, None], 1).mean()))


def ours(compress: str | None, ids: np.ndarray, model: str = llama.NAME) -> float:
    params = jax_npu.freeze(in_f32(llama.load(model)), compress)
    return perplexity_of(np.asarray(jax.jit(llama.logits)(params, ids)), ids)


def by_intels_route(ids: np.ndarray) -> tuple[float, float]:
    """In f32, and in int4 with our settings. As with us, the head is int8 and the embeddings are exact."""
    embeddings = in_f32(llama.load())["embed_tokens"]["weight"][ids]
    twin = Twin("torch_transformers:LlamaLogits", (llama.NAME,), (embeddings,))
    model = intel_route.convert(twin.module, twin.inputs)
    exact = perplexity_of(run_in_f32(model, twin.inputs)[0], ids)
    return exact, perplexity_of(run_in_f32(intel_route.compressed(model, "int4"), twin.inputs)[0], ids)


def table() -> list[harness.Row]:
    ids = english()
    f32, int8, int4, nf4 = (harness.in_new_process(ours, each, ids) for each in (None, "int8", "int4", "nf4"))
    larger = {each: harness.in_new_process(ours, each, ids, LARGER) for each in (None, "int4", "nf4")}
    their_f32, their_int4 = harness.in_new_process(by_intels_route, ids)
    pairs = {
        "f32 over Intel's route in f32": (f32, their_f32),
        "int8 over f32": (int8, f32),
        "int4 over f32": (int4, f32),
        "int4 over NNCF's own int4": (int4, their_int4),
        "nf4 over f32": (nf4, f32),
        "360M: int4 over f32": (larger["int4"], larger[None]),
        "360M: nf4 over f32": (larger["nf4"], larger[None]),
        "360M: nf4 over int4": (larger["nf4"], larger["int4"]),
    }
    return [
        {"Weights": name, "Perplexity": f"{a:.2f}", "Over": f"{b:.2f}", "Ratio": f"{a / b:.3f}"}
        for name, (a, b) in pairs.items()
    ]
