"""Streams text from DistilGPT2, a token at a time, under jax.jit on the NPU."""

import argparse

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jax_npu
from models import gpt2

CACHE_SIZES = (128, 256, 512, 1024)  # Each size compiles anew, so there are few. The last is the model's limit.
TOP_K = 40


def sample(logits: np.ndarray, rng: np.random.Generator) -> int:
    best = np.argpartition(logits, -TOP_K)[-TOP_K:]
    return int(best[np.argmax(logits[best] + rng.gumbel(size=TOP_K))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about a small computer is")
    parser.add_argument("--tokens", type=int, default=50, help="how many to add, at most (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or args.seed < 0:
        parser.error("--tokens must be 1 or more, and --seed 0 or more")

    tokenizer = Tokenizer.from_file(hf_hub_download(gpt2.NAME, "tokenizer.json"))
    tokens = tokenizer.encode(args.prompt).ids
    if not tokens:
        parser.error("the prompt is empty")
    length = len(tokens) + args.tokens
    if length > CACHE_SIZES[-1]:
        parser.error(f"the prompt's {len(tokens)} tokens and {args.tokens} more exceed the model's {CACHE_SIZES[-1]}")

    npu = jax.devices("npu")[0]
    params = jax.device_put(gpt2.load(), npu)
    cache = jax.device_put(gpt2.empty_cache(params, next(size for size in CACHE_SIZES if size >= length)), npu)
    step = jax.jit(gpt2.decode_step, donate_argnames="cache")  # Donated, so that it is updated in place.

    rng, stream = np.random.default_rng(args.seed), DecodeStream(skip_special_tokens=True)
    print(args.prompt, end="", flush=True)
    for position in range(length - 1):
        logits, cache = step(params, cache, np.int32([tokens[position]]), np.int32(position))
        if position == len(tokens) - 1:  # The prompt has been read.
            tokens.append(sample(np.asarray(logits)[0], rng))
            if tokens[-1] == tokenizer.token_to_id("<|endoftext|>"):
                break
            print(stream.step(tokenizer, tokens[-1]) or "", end="", flush=True)  # None in the middle of a character
    print(f"\n\nOn {npu.device_kind}: {jax_npu.stats()}")


if __name__ == "__main__":
    main()
