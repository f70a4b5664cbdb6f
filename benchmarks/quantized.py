"""What quantisation gains by Intel's estimate, and what it costs in accuracy on the emulator."""

import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

import intel_route
import jax_npu
import workloads
from classify_image import preprocess
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.runtime.execution import binding
from jax_npu.runtime.quantise.activations import import_nncf
from jax_npu.runtime.quantise.exact import run_in_f32
from models import gpt2, minilm

os.environ["JAX_NPU_CACHE_MB"] = "0"

# From Abraham Lincoln's Gettysburg Address (1863), which is in the public domain.
SENTENCES = [
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty,"
    " and dedicated to the proposition that all men are created equal.",
    "Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so"
    " dedicated, can long endure.",
    "We are met on a great battle-field of that war.",
    "We have come to dedicate a portion of that field, as a final resting place for those who here gave their lives"
    " that that nation might live.",
    "It is altogether fitting and proper that we should do this.",
    "The brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or"
    " detract.",
    "The world will little note, nor long remember what we say here, but it can never forget what they did here.",
]
# Photos that come with scikit-image.
CALIBRATION_PHOTOS, TEST_PHOTOS = ("astronaut", "coffee", "hubble_deep_field"), ("chelsea", "rocket")


def tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def row(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)


def language_model() -> None:
    step = workloads.gpt2_decode_step()
    ids = np.array([tokenizer(gpt2.NAME).encode(" ".join(SENTENCES)).ids], np.int32)
    figures = {}
    for compress in (None, "int8", "int4"):
        params = jax_npu.freeze(step.params, compress)
        report = jax_npu.explain(jax.jit(step.function, donate_argnums=1), params, *step.inputs)
        chances = jax.nn.log_softmax(np.asarray(jax.jit(gpt2.logits)(params, ids))[0, :-1])
        figures[compress] = np.array(
            [
                sum(report.estimate("4000").values()),
                sum(region["weight_bytes"] for region in report.to_dict()["regions"]),
                np.exp(-np.take_along_axis(np.asarray(chances), ids[0, 1:, None], 1).mean()),
            ]
        )
        if compress:
            estimate, size, perplexity = figures[compress] / figures[None]
            row(
                f"distilgpt2 decode step, {compress}: estimate over f16",
                f"{estimate:.2f} ({figures[compress][0]:.0f} µs)",
            )
            row(f"distilgpt2, {compress}: bytes of weights over f16", f"{size:.2f}")
            row(f"distilgpt2, {compress}: perplexity over f32", f"{perplexity:.3f}")


@mock.patch.object(binding, "LARGE_MODEL_BYTES", 0)  # The weights are resident, as those of the whole model are.
def billion_mlp() -> None:
    """One MLP of Llama 3.2 1B's shape, on 5010: the earlier platforms' estimates misprice four bits."""

    def mlp(p: list[jax.Array], x: jax.Array) -> jax.Array:
        return x + (jax.nn.silu(x @ p[0]) * (x @ p[1])) @ p[2]

    random, shapes = np.random.default_rng(0), ((2048, 8192), (2048, 8192), (8192, 2048))
    weights = [0.02 * random.standard_normal(shape, np.float32) for shape in shapes]
    for name, tokens in ("a token", 1), ("128 tokens", 128):
        x, figures = jax.ShapeDtypeStruct((1, tokens, 2048), np.float32), {}
        for compress in "int8", "int4", "nf4":
            report = jax_npu.explain(mlp, jax_npu.freeze(weights, compress), x)
            figures[compress] = sum(report.estimate("5010").values())
            ratio = figures[compress] / figures["int8"]
            row(f"a 1B model's MLP on 5010, {name}, {compress}: over int8", f"{ratio:.2f} ({figures[compress]:.0f} µs)")


def crops(names: tuple[str, ...]) -> list[tuple[np.ndarray]]:
    """Each photo whole, and its four corners."""
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in names]
    boxes = [(0, 0, 1, 1), *((x, y, x + 0.7, y + 0.7) for x in (0, 0.3) for y in (0, 0.3))]
    return [(preprocess(photo.crop(tuple(np.multiply(box, photo.size * 2)))),) for photo in photos for box in boxes]


def image_classifier() -> None:
    network, calibration, held_out = workloads.resnet18(), crops(CALIBRATION_PHOTOS), crops(TEST_PHOTOS)
    assert network.twin
    ours, nncf = jax_npu.quantize(network.function, network.params, calibration), import_nncf()
    theirs = intel_route.convert(network.twin.module, network.twin.inputs)
    theirs = nncf.quantize(theirs, nncf.Dataset([image for (image,) in calibration]), subset_size=len(calibration))
    with tempfile.TemporaryDirectory() as folder:
        intel_route.save_for_estimates(theirs, xml := Path(folder, "model.xml"))
        their_estimate = estimate_ir(xml, "4000")
    estimate = sum(jax_npu.explain(ours, *held_out[0]).estimate("4000").values())
    row("ResNet-18, all int8: estimate over Intel's route", f"{estimate / their_estimate:.2f} ({estimate:.0f} µs)")

    def logits(function: Any) -> np.ndarray:
        return np.array([function(image) for (image,) in held_out])

    in_f32 = jax.jit(network.function)
    exact = logits(lambda image: in_f32(network.params, image))
    for name, function in (("jax-npu", ours), ("Intel's route", lambda image: run_in_f32(theirs, [image])[0])):
        error = np.linalg.norm(logits(function) - exact) / np.linalg.norm(exact)
        row(f"ResNet-18, all int8: error of the logits, {name}", f"{error:.2%}")


def sentence_encoder() -> None:
    words = tokenizer(minilm.NAME)
    words.enable_padding(length=64)
    encodings = words.encode_batch(SENTENCES)
    batch = np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])
    embed, params = jax.jit(minilm.embed), minilm.load()
    cosines = (np.asarray(embed(params, *batch)) * np.asarray(embed(jax_npu.freeze(params, "int8"), *batch))).sum(1)
    row("MiniLM, int8: lowest cosine similarity to f32", f"{cosines.min():.4f}")


if __name__ == "__main__":
    print("Estimates are those of Intel's compiler, for platform 4000 unless stated. They are not timings.\n")
    print("| Figure | Value |\n|---|---|")
    billion_mlp()
    language_model()
    image_classifier()
    sentence_encoder()
