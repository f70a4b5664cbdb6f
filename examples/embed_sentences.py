"""Ranks sentences by how near they are in meaning to the first, with MiniLM under jax.jit on the NPU."""

import argparse

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jax_npu
from models import minilm

BUCKETS = (32, 128, 256)  # Each length compiles anew, so sentences are padded to one of a few.
SENTENCES = [
    "How do I make my laptop's battery last longer?",
    "The bakery opens at seven.",
    "Dimming the screen saves power.",
    "My computer runs out of charge by noon.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="two or more, each in quotes")
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give two or more sentences, each in quotes")

    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.NAME, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encodings = tokenizer.encode_batch(sentences)
    if (longest := max(map(len, encodings))) > BUCKETS[-1]:
        parser.error(f"a sentence has {longest} tokens, and the model takes {BUCKETS[-1]}")

    npu = jax.devices("npu")[0]
    params, embed = jax.device_put(minilm.load(), npu), jax.jit(minilm.embed)
    vectors = []
    for encoding in encodings:
        encoding.pad(next(size for size in BUCKETS if size >= len(encoding)))
        vectors.append(np.asarray(embed(params, np.int32([encoding.ids]), np.int32([encoding.attention_mask])))[0])

    print(f"Cosine similarity to: {sentences[0]}")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences[1:], strict=True), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")
    print(f"\nOn {npu.device_kind}: {jax_npu.stats()}")


if __name__ == "__main__":
    main()
