"""Chats with a model of the Llama family, under jax.jit on the NPU. Each line of standard input is a turn."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

import jax
import numpy as np
import transformers
from jax.typing import ArrayLike
from jinja2 import TemplateError
from safetensors import SafetensorError
from tokenizers.decoders import DecodeStream

import jax_npu
from models import llama
from models.common import Params
from takeover import Takeover

with suppress(ImportError):
    import readline  # noqa: F401 (it gives `input` editing and long lines, where the system has it)

Message = dict[str, str]
Sampler = Callable[[np.ndarray], int]


class Model:
    """Weights, a cache, and the tokens that the cache holds. It runs two shapes: a chunk, and one token."""

    def __init__(self, params: Params, context: int, chunk: int) -> None:
        self.params, self.context, self.chunk = params, context, min(chunk, context)
        self.cache = jax.device_put(llama.empty_cache(params, context), jax.devices("npu")[0])
        self.held: list[int] = []
        self.step = jax.jit(llama.step, donate_argnames="cache")  # Donated, so that it is updated in place.

    def read(self, prompt: list[int]) -> np.ndarray:
        """The logits of what follows `prompt`. What it shares with the cache is not computed again."""
        shared = 0
        while shared < min(len(self.held), len(prompt) - 1) and self.held[shared] == prompt[shared]:
            shared += 1
        for position in range(shared, len(prompt), self.chunk):
            start = min(position, self.context - self.chunk)  # A chunk that passed the cache's end would be shifted.
            ids = prompt[start : start + self.chunk]
            padded = np.pad(np.array([ids], np.int32), [(0, 0), (0, self.chunk - len(ids))], mode="edge")
            logits, self.cache = self.step(self.params, self.cache, padded, np.int32(start), np.int32(len(ids) - 1))
        self.held = list(prompt)
        return np.asarray(logits, np.float32)[0]

    def append(self, token: int) -> np.ndarray:
        """The logits of what follows one more token."""
        logits, self.cache = self.step(self.params, self.cache, np.array([[token]], np.int32), np.int32(len(self.held)))
        self.held.append(token)
        return np.asarray(logits, np.float32)[0]

    def generate(self, logits: np.ndarray, sample: Sampler, stops: set[int]) -> Iterator[int]:
        """Tokens from these logits on, until one of `stops` comes or the cache is full."""
        while len(self.held) < self.context and (token := sample(logits)) not in stops:
            yield token
            logits = self.append(token)


def sampler(temperature: float, top_k: int, seed: int | None) -> Sampler:
    rng = np.random.default_rng(seed)

    def sample(logits: np.ndarray) -> int:
        if temperature == 0:
            return int(logits.argmax())
        best = np.argpartition(logits, -min(top_k, len(logits)))[-top_k:]
        return int(best[np.argmax(logits[best] + temperature * rng.gumbel(size=len(best)))])

    return sample


class Tokenizer:
    """A model's vocabulary, its chat template, and the tokens that end its turn."""

    def __init__(self, model: str) -> None:
        llama.fetch(model, "tokenizer.json")  # Transformers' own error for this file is obscure.
        transformers.logging.set_verbosity_error()
        # AutoTokenizer of Transformers 4 cannot read what 5 saves: its class names and its `extra_special_tokens`.
        self.inner = transformers.PreTrainedTokenizerFast.from_pretrained(model, extra_special_tokens={})
        if not self.inner.chat_template:
            raise ValueError("it has no chat template, so try its instruction-tuned version")
        self.stops = {self.inner.eos_token_id}
        for file in ("config.json", "generation_config.json"):
            self.stops.update(np.ravel(llama.read_json(model, file).get("eos_token_id", [])).tolist())

    def prompt(self, messages: list[Message]) -> list[int]:
        text = self.inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.inner.encode(text, add_special_tokens=False)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load(args: argparse.Namespace, takeover: Takeover) -> tuple[Model, Tokenizer]:
    def place(tensor: np.ndarray) -> ArrayLike:
        tensor = tensor.astype(np.float32) if args.float32 else tensor
        return jax_npu.freeze(tensor, args.compress) if args.compress else jax.device_put(tensor, jax.devices("npu")[0])

    note(f"Loading {args.model}...")
    try:
        # What can be wrong is tried first, because the weights may be a long download.
        limit = llama.read_config(llama.read_settings(args.model)).max_positions
        if args.context and args.context > limit:
            raise ValueError(f"--context {args.context} is more than its {limit} positions")
        tokenizer = Tokenizer(args.model)
        greeting = tokenizer.prompt([{"role": "user", "content": "Hello"}])
        model = Model(llama.load(args.model, place), args.context or min(limit, 2048), args.chunk)
    except (ImportError, KeyError, OSError, SafetensorError, TemplateError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
        sys.exit(f"error: cannot load {args.model}: {reason}")

    with takeover.watching():
        note(f"Compiling for chunks of {model.chunk} tokens (1 of 2)...")
        logits = model.read(greeting[: model.context - 1])
        note("Compiling for single tokens (2 of 2)...")
        model.append(int(logits.argmax()))
    return model, tokenizer


def reply(model: Model, tokenizer: Tokenizer, prompt: list[int], sample: Sampler, limit: int | None) -> str:
    """Streams the reply, and returns it."""
    began = time.perf_counter()
    logits = model.read(prompt)
    read = time.perf_counter()
    stream, tokens = DecodeStream(skip_special_tokens=True), []
    for token in islice(model.generate(logits, sample, tokenizer.stops), limit):
        tokens.append(token)
        # It gives None in the middle of a character.
        print(stream.step(tokenizer.inner.backend_tokenizer, token) or "", end="", flush=True)
    print(flush=True)
    steps = len(model.held) - len(prompt)
    note(
        f"[{len(tokens)} tokens, {steps / (time.perf_counter() - read):.1f} tokens a second"
        f" on {jax.devices('npu')[0].device_kind}; the prompt took {read - began:.2f} s;"
        f" context {len(model.held)} of {model.context}]"
    )
    return tokenizer.inner.backend_tokenizer.decode(tokens)


def lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line.encode(errors="replace").decode()  # The tokenizer refuses bytes that were not text.


def converse(args: argparse.Namespace) -> None:
    model, tokenizer = load(args, takeover := Takeover())
    sample = sampler(args.temperature, args.top_k, args.seed)
    full = f"The context of {model.context} tokens is full"
    history: list[Message] = []
    note("Ready. Ctrl-D or Ctrl-C ends the chat.")
    for line in lines():
        message = {"role": "user", "content": line}
        if (alone := len(tokenizer.prompt([message]))) >= model.context:
            note(f"{full}: that message alone takes {alone}, so it is left out. --context sets the size.")
            continue
        if len(tokenizer.prompt([*history, message])) >= model.context:
            note(f"{full}, so this message starts a new conversation. --context sets the size.")
            history.clear()
        history.append(message)
        with takeover.watching():
            text = reply(model, tokenizer, tokenizer.prompt(history), sample, args.tokens)
        history.append({"role": "assistant", "content": text})
        if len(model.held) == model.context:
            note(f"{full}, so the reply ends here, and a new conversation starts. --context sets the size.")
            history.clear()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.NAME, help="a name on the hub, or a folder (default: %(default)s)")
    parser.add_argument("--compress", metavar="int8|int4|nf4", help="the type that the device holds the weights in")
    parser.add_argument("--float32", action="store_true", help="compute in f32, not in the checkpoint's type")
    parser.add_argument("--temperature", type=float, default=0.6, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to sample from (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="makes the sampling repeatable")
    parser.add_argument("--tokens", type=int, help="the most in one reply")
    parser.add_argument("--context", type=int, help="positions in the cache (default: 2048, or all the model has)")
    parser.add_argument("--chunk", type=int, default=128, help="tokens of a prompt in each call (default: %(default)s)")
    args = parser.parse_args(argv)
    sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a file or a pipe in its old code page.
    for name, least in {"temperature": 0, "top_k": 1, "seed": 0, "tokens": 1, "context": 2, "chunk": 1}.items():
        if (value := getattr(args, name)) is not None and not least <= value < np.inf:
            sys.exit(f"error: --{name.replace('_', '-')} must be {least} or more, not {value}")
    if args.compress not in (None, "int8", "int4", "nf4"):
        sys.exit(f"error: --compress must be int8, int4 or nf4, not {args.compress!r}")
    args.model = os.path.expanduser(args.model)
    try:
        converse(args)
    except KeyboardInterrupt:
        note("")


if __name__ == "__main__":
    main()
