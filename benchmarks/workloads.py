"""What the benchmark runs: networks in JAX, most with a twin in PyTorch that has the same weights."""

import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import flax_networks
from models import common, dinov2, gpt2, resnet
from models import llama as llama
from models import minilm as minilm
from models import whisper as whisper


@dataclass(frozen=True)
class Twin:
    """Named, not built, so that a process that measures only JAX never loads PyTorch."""

    name: str  # of a torch.nn.Module, as "file:Class"
    arguments: tuple[Any, ...]  # of its constructor
    inputs: tuple[np.ndarray, ...]

    @property
    def module(self) -> Any:
        return pkgutil.resolve_name(self.name)(*self.arguments)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]  # called as function(params, *inputs)
    params: Any
    inputs: tuple[Any, ...]
    twin: Twin | None = None
    donated: int | None = None  # which argument is state; the function then returns (result, next state)
    compared: Callable[[Any], Any] = lambda results: results  # the part to check, in the form of the twin's results


class OnDevice:
    """A workload under jax.jit. Each call takes the state that the last one returned."""

    def __init__(self, workload: Workload, device: jax.Device) -> None:
        self.workload, self.device = workload, device
        # A new function each time, or JAX would reuse what it compiled under other options.
        self.function = jax.jit(partial(workload.function), donate_argnums=workload.donated)
        self.arguments = jax.device_put([workload.params, *workload.inputs], device)

    def __call__(self) -> Any:
        results = jax.block_until_ready(self.function(*self.arguments))
        if self.workload.donated is not None:
            self.arguments[self.workload.donated] = results[1]
        return results

    def from_the_start(self) -> Any:
        """The results to compare, of a call on the workload's first state."""
        if (index := self.workload.donated) is not None:
            self.arguments[index] = jax.device_put((self.workload.params, *self.workload.inputs)[index], self.device)
        return jax.tree.map(np.array, self.workload.compared(self()))  # a copy: the next call reuses the state's memory


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def in_f32(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(np.float32), params)


def resnet18() -> Workload:
    inputs = (normal(1, 3, 224, 224),)
    twin = Twin("torch_resnet:ResNet18", (common.checkpoint(resnet.NAME),), inputs)
    return Workload(resnet.resnet18, resnet.load(), inputs, twin)


def minilm_128_tokens() -> Workload:
    mask = (np.arange(128) < 100).astype(np.int32)[None]
    inputs = (np.random.default_rng(0).integers(1000, 30000, mask.shape, dtype=np.int32) * mask, mask)
    twin = Twin("torch_transformers:SentenceEncoder", (minilm.NAME,), inputs)
    return Workload(minilm.embed, minilm.load(), inputs, twin)


def past_of(cache: Any) -> list[np.ndarray]:
    """A cache as a twin takes it: with its heads first, and without the row that the step appends."""
    return [np.ascontiguousarray(array[:, :-1].swapaxes(1, 2), np.float32) for array in jax.tree.leaves(cache)]


def logits_and_new_rows(position: np.ndarray, results: Any) -> list[np.ndarray]:
    logits, cache = jax.device_get(results)
    return [logits, *(array[:, position, :, None] for array in jax.tree.leaves(cache))]


def gpt2_decode_step() -> Workload:
    cache = [tuple(normal(1, 128, 12, gpt2.HEAD_SIZE, seed=2 * layer + i) for i in range(2)) for layer in range(6)]
    token, position = np.array([464], np.int32), np.array(100, np.int32)
    twin = Twin("torch_transformers:DecodeStep", (gpt2.NAME,), (token, position[None], *past_of(cache)))
    inputs, compared = (cache, token, position), partial(logits_and_new_rows, position)
    return Workload(gpt2.decode_step, gpt2.load(), inputs, twin, donated=1, compared=compared)


def llama_step(params: Any, positions: int, tokens: int = 1, start: int | None = None) -> Workload:
    """A step on a cache of random rows, by default at its end. Only a step of one token has a twin."""
    seeds, shapes = itertools.count(), jax.eval_shape(lambda: llama.empty_cache(params, positions))
    cache = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=next(seeds)).astype(leaf.dtype), shapes)
    ids, position = (
        np.full((1, tokens), 464, np.int32),
        np.array(positions - tokens if start is None else start, np.int32),
    )
    twin = Twin("torch_transformers:LlamaStep", (llama.NAME,), (ids[0], position[None], *past_of(cache)))
    inputs, compared = (cache, ids, position), partial(logits_and_new_rows, position)
    return Workload(llama.step, params, inputs, twin if tokens == 1 else None, donated=1, compared=compared)


def whisper_encoder() -> Workload:
    inputs = (normal(1, 80, 3000),)
    twin = Twin("torch_transformers:SpeechEncoder", (whisper.NAME,), inputs)
    return Workload(whisper.encode, whisper.load(), inputs, twin)


def dinov2_small() -> Workload:
    inputs = (normal(1, 3, dinov2.IMAGE_SIZE, dinov2.IMAGE_SIZE),)
    twin = Twin("torch_transformers:ImageEncoder", (dinov2.NAME, dinov2.IMAGE_SIZE), inputs)
    return Workload(dinov2.encode, dinov2.load(), inputs, twin)


def mobilenet() -> Workload:
    network, inputs = flax_networks.MobileNet(), (normal(1, 224, 224, 3),)
    variables = flax_networks.random_variables(network, *inputs)
    return Workload(network.apply, variables, inputs, Twin("torch_mobilenet:MobileNet", (variables,), inputs))


def training_step(network: Any, *shape: int) -> Workload:
    x, labels = normal(*shape), np.arange(shape[0], dtype=np.int32) % 10
    params = flax_networks.random_variables(network, x)
    with jax.default_device(jax.devices("cpu")[0]):
        state = jax.device_get((params, flax_networks.OPTIMIZER.init(params)))

    def loss_and_gradients(results: Any) -> Any:
        # Not the weights: Adam's first update is the gradient's sign, which rounding may flip near zero.
        loss, (_, optimizer_state) = results
        return loss, optax.tree.get(optimizer_state, "mu")

    step = partial(flax_networks.train_step, network)
    return Workload(step, state, (x, labels), donated=0, compared=loss_and_gradients)


def lstm() -> Workload:
    network, x = flax_networks.LSTM(), normal(16, 100, 64)
    return Workload(network.apply, flax_networks.random_variables(network, x), (x,))


def transformer_stack(layers: int, width: int = 256) -> Workload:
    """MiniLM's blocks on 128 tokens. Each has weights of its own, so that no compiler can share them."""
    seeds = itertools.count()

    def pair(*shape: int, mean: float = 0) -> dict[str, np.ndarray]:
        weight, bias = normal(*shape, seed=next(seeds)), normal(shape[0], seed=next(seeds))
        return {"weight": mean + 0.03 * weight, "bias": 0.03 * bias}

    def layer() -> common.Params:
        projections = {name: pair(width, width) for name in ("query", "key", "value")}
        output = {"dense": pair(width, width), "LayerNorm": pair(width, mean=1)}
        return {
            "attention": {"self": projections, "output": output},
            "intermediate": {"dense": pair(4 * width, width)},
            "output": {"dense": pair(width, 4 * width), "LayerNorm": pair(width, mean=1)},
        }

    def stack(params: list[common.Params], x: jax.Array, bias: jax.Array) -> jax.Array:
        for block in params:
            x = minilm.block(block, x, bias)
        return x

    inputs = normal(1, 128, width), np.zeros((1, 1, 1, 128), np.float32)
    return Workload(stack, [layer() for _ in range(layers)], inputs)


def warm_up(device: jax.Device) -> None:
    """Pays what a process pays only once: loading the compiler and OpenVINO, and starting their threads."""
    OnDevice(transformer_stack(1, width=128), device)()


# Functions, so that only the chosen workloads are downloaded and held in memory.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet18": resnet18,
    "minilm": minilm_128_tokens,
    "gpt2-decode": gpt2_decode_step,
    "dinov2": dinov2_small,
    "mobilenet": mobilenet,
    "train-mlp": partial(training_step, flax_networks.MLP(), 128, 784),
    "train-cnn": partial(training_step, flax_networks.CNN(), 32, 28, 28, 1),
    "train-dropout": partial(training_step, flax_networks.DropoutCNN(), 32, 28, 28, 1),
    "lstm": lstm,
}


def with_twins(names: Iterable[str]) -> Iterator[tuple[str, Workload, Twin]]:
    for name in names:
        if twin := (workload := WORKLOADS[name]()).twin:
            yield name, workload, twin
        else:
            print(f"{name} is left out: it has no twin in PyTorch to compare with.", file=sys.stderr)
