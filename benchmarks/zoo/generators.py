"""Language and speech models that generate through their library's own call, at the widths of real checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

LAYERS, POSITIONS, VOCABULARY, PROMPT = 2, 1024, 8192, 16


@dataclass
class Sizes:
    """A layer's sizes, from which follows what one token needs."""

    width: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int  # Of the feed-forward block. With experts, the sum over the chosen ones.
    matrices: int = 3  # In the feed-forward block: 3 with a gate, and 2 without.
    experts: int = 0
    window: int = POSITIONS
    frames: int = 0  # Of an encoder's result, which cross-attention reads.

    @property
    def weights(self) -> int:
        """How many weights a token multiplies by, the head's included."""
        query_sized = 4 if self.frames else 2  # Each attention projects its queries and its result.
        attention = (query_sized * self.heads + 2 * self.key_heads) * self.head_size
        return self.width * (LAYERS * (attention + self.matrices * self.hidden + self.experts) + VOCABULARY)

    @property
    def cached(self) -> int:
        """How many numbers a token reads from the keys and values."""
        return LAYERS * 2 * (self.window + self.frames) * self.key_heads * self.head_size

    @property
    def flops(self) -> int:
        return 2 * (self.weights + self.cached * self.heads // self.key_heads)


@dataclass
class Generator:
    generate: Callable[[Any, int], np.ndarray]  # Given the weights and a count, it returns that many greedy tokens.
    weights: Any
    sizes: Sizes
    quantised: str | None = None  # "int8" or "int4", if the library has quantised the weights.


GENERATORS: dict[str, tuple[str, Callable[[], Generator]]] = {}  # By name: the library, and what builds the model.


def generator(library: str) -> Callable[[Callable[[], Generator]], None]:
    """Adds a model under its function's name. The function imports its own library, since that takes seconds."""
    return lambda build: GENERATORS.update({build.__name__: (library, build)})


def _weight(random: np.random.Generator, name: str, shape: tuple[int, ...], width: int) -> np.ndarray:
    """Embeddings are small. Otherwise a head that is tied to them would choose the last token again and again."""
    noise = random.standard_normal(shape, np.float32)
    if "bias" in name or len(shape) == 1:
        return 0.1 * noise + ("bias" not in name)
    is_embedding = "embed" in name and "reverse" not in name
    return noise * np.float32((0.2 if is_embedding else 1.5) / math.sqrt(width))


def _tokens(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, VOCABULARY, (1, count), np.int32)


def _keras_hub(family: str, sizes: Sizes, quantised: str | None = None, **settings: Any) -> Generator:
    """KerasHub fills all positions after the prompt, so the prompt's mask sets the count."""
    import keras
    import keras_hub

    settings = {"intermediate_dim": sizes.hidden, "hidden_dim": sizes.width} | settings
    settings |= {"num_query_heads": sizes.heads, "num_key_value_heads": sizes.key_heads}
    with keras.StatelessScope(initialize_variables=False):  # Keras's own initialisers are slow.
        backbone = getattr(keras_hub.models, f"{family}Backbone")(VOCABULARY, num_layers=LAYERS, **settings)
    keras.utils.clear_session()  # Forgets the initialisers that were put off.
    random = np.random.default_rng(0)
    for variable in backbone.weights:
        variable.assign(_weight(random, variable.name, variable.shape, sizes.width))
    model = getattr(keras_hub.models, f"{family}CausalLM")(backbone=backbone, preprocessor=None)
    if quantised:
        model.quantize(quantised)
    model.compile(sampler="greedy")

    def generate(weights: list[jax.Array], count: int) -> np.ndarray:
        for variable, value in zip(model.weights, weights, strict=True):
            variable.assign(value)
        prompt = {"token_ids": _tokens(POSITIONS), "padding_mask": np.arange(POSITIONS)[None] < POSITIONS - count}
        if family == "Gemma3":  # It returns its images, and fails if they are None.
            prompt["images"] = np.zeros((1, 0, 1, 1, 3), np.float32)
        return model.generate(prompt, stop_token_ids=None)["token_ids"][0, -count:]

    return Generator(generate, [np.asarray(variable.value) for variable in model.weights], sizes, quantised)


def _qwen3(quantised: str | None = None) -> Generator:
    """Qwen3 0.6B."""
    return _keras_hub("Qwen3", Sizes(1024, 16, 8, 128, 3072), quantised, head_dim=128)


def _gemma3(quantised: str | None = None) -> Generator:
    """Gemma 3 1B, whose first layers look back over 512 positions."""
    settings = dict.fromkeys(("use_post_ffw_norm", "use_post_attention_norm", "use_sliding_window_attention"), True)
    sizes = Sizes(1152, 4, 1, 256, 6912, window=512)
    return _keras_hub("Gemma3", sizes, quantised, image_size=None, head_dim=256, sliding_window_size=512, **settings)


@generator("KerasHub")
def llama() -> Generator:
    """Llama 3.2 1B."""
    return _keras_hub("Llama", Sizes(2048, 32, 8, 64, 8192), tie_word_embeddings=True)


@generator("KerasHub")
def gemma3() -> Generator:
    return _gemma3()


@generator("KerasHub")
def qwen3() -> Generator:
    return _qwen3()


@generator("KerasHub")
def mistral() -> Generator:
    """H2O-Danube 1.8B."""
    return _keras_hub("Mistral", Sizes(2560, 32, 8, 80, 6912), sliding_window=4096)


@generator("KerasHub")
def qwen3_moe() -> Generator:
    """Granite 3.1 1B's widths: 8 of 32 experts."""
    sizes = Sizes(1024, 16, 8, 64, 8 * 512, experts=32)
    return _keras_hub("Qwen3Moe", sizes, head_dim=64, moe_intermediate_dim=512, num_experts=32, top_k=8)


@generator("KerasHub")
def qwen3_int8() -> Generator:
    return _qwen3("int8")


@generator("KerasHub")
def gemma3_int4() -> Generator:
    return _gemma3("int4")


def _flax(name: str, sizes: Sizes, inputs: np.ndarray, start: int, **settings: Any) -> Generator:
    """`max_length` is the size of the cache, so the count is set by forcing the end token. `start` tokens are given."""
    import transformers

    kind, end = getattr(transformers, name), VOCABULARY - 1
    config = kind.config_class(vocab_size=VOCABULARY, bos_token_id=0, pad_token_id=end, eos_token_id=end, **settings)
    model = kind(config, _do_init=False)

    @jax.jit
    def complete(weights: Any, inputs: jax.Array, length: jax.Array) -> jax.Array:
        stop = transformers.FlaxLogitsProcessorList([transformers.FlaxForcedEOSTokenLogitsProcessor(length, end)])
        return model.generate(inputs, params=weights, max_length=POSITIONS, logits_processor=stop).sequences

    def generate(weights: Any, count: int) -> np.ndarray:
        return np.asarray(complete(weights, inputs, start + count))[0, start : start + count]

    def weight(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        return _weight(random, jax.tree_util.keystr(path), leaf.shape, sizes.width)

    random = np.random.default_rng(0)
    return Generator(generate, jax.tree.map_with_path(weight, model.params_shape_tree), sizes)


@generator("Transformers")
def gpt2() -> Generator:
    """GPT-2's smallest."""
    sizes = Sizes(768, 12, 12, 64, 3072, matrices=2)
    return _flax("FlaxGPT2LMHeadModel", sizes, _tokens(PROMPT), PROMPT, n_layer=LAYERS)


@generator("Transformers")
def whisper() -> Generator:
    """Whisper-base."""
    sizes = Sizes(512, 8, 8, 64, 2048, matrices=2, frames=1500)
    stack = {"layers": LAYERS, "attention_heads": sizes.heads, "ffn_dim": sizes.hidden}
    settings = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    settings |= {"d_model": sizes.width, "max_target_positions": POSITIONS}
    settings |= {"decoder_start_token_id": 0, "begin_suppress_tokens": None}
    sound = np.random.default_rng(0).standard_normal((1, 80, 2 * sizes.frames), np.float32)
    return _flax("FlaxWhisperForConditionalGeneration", sizes, sound, 1, **settings)


@generator("torchax")
def qwen2() -> Generator:
    """Qwen2.5 0.5B, by the recipe in docs/libraries.md, since `generate` is not jitted under torchax."""
    import torch
    import torchax
    import transformers

    sizes = Sizes(896, 14, 2, 64, 4864)
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
    )

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.Qwen2ForCausalLM(config).eval()

        def forward(self, ids: torch.Tensor, state: list[Any]) -> tuple[torch.Tensor, list[Any]]:
            cache = transformers.StaticCache(config, POSITIONS)
            for layer, arrays in zip(cache.layers, state, strict=True):
                layer.keys, layer.values, layer.cumulative_length = arrays
                layer.is_initialized, layer.device = True, ids.device
            logits = self.model(ids, cache=cache, logits_to_keep=1).logits
            return logits, [(layer.keys, layer.values, layer.cumulative_length) for layer in cache.layers]

    initial, forward = torchax.extract_jax(Step())
    step = jax.jit(lambda weights, ids, state: forward(weights, (ids, state)), donate_argnames="state")

    def generate(weights: Any, count: int) -> np.ndarray:
        empty = np.zeros((1, sizes.key_heads, POSITIONS, sizes.head_size), np.float32)
        state = jax.device_put([(empty, empty, np.int32(0))] * LAYERS, jax.tree.leaves(weights)[0].device)
        ids = [_tokens(PROMPT)]
        for _ in range(count):
            logits, state = step(weights, ids[-1], state)
            ids.append(np.asarray(logits).argmax(-1).astype(np.int32))
        return np.ravel(ids[1:])

    random = np.random.default_rng(0)
    weights = {
        name: np.asarray(array) if "inv_freq" in name else _weight(random, name, array.shape, sizes.width)
        for name, array in initial.items()
    }
    return Generator(generate, weights, sizes)
