"""What the benchmark runs: networks in JAX, most with a twin in PyTorch that has the same weights."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import flax_networks
from models import common, dinov2, gpt2, minilm, resnet
from torch_mobilenet import MobileNet
from torch_resnet import ResNet18
from torch_transformers import DecodeStep, ImageEncoder, SentenceEncoder


@dataclass(frozen=True)
class Twin:
    module: torch.nn.Module  # called as module(*inputs)
    inputs: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]  # called as function(params, *inputs)
    params: Any
    inputs: tuple[Any, ...]
    twin: Twin | None = None
    donated: int | None = None  # which argument is state; the function then returns (result, next state)
    compared: Callable[[Any], Any] = lambda results: results  # the part to check, in the form of the twin's results


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def resnet18() -> Workload:
    inputs = (normal(1, 3, 224, 224),)
    return Workload(resnet.resnet18, resnet.load(), inputs, Twin(ResNet18(common.checkpoint(resnet.NAME)), inputs))


def minilm_128_tokens() -> Workload:
    mask = (np.arange(128) < 100).astype(np.int32)[None]
    inputs = (np.random.default_rng(0).integers(1000, 30000, mask.shape, dtype=np.int32) * mask, mask)
    return Workload(minilm.embed, minilm.load(), inputs, Twin(SentenceEncoder(minilm.NAME), inputs))


def gpt2_decode_step() -> Workload:
    cache = [tuple(normal(1, 128, 12, gpt2.HEAD_SIZE, seed=2 * layer + i) for i in range(2)) for layer in range(6)]
    token, position = np.array([464], np.int32), np.array(100, np.int32)
    past = [np.ascontiguousarray(array[:, :-1].swapaxes(1, 2)) for array in jax.tree.leaves(cache)]

    def logits_and_new_rows(results: Any) -> list[np.ndarray]:
        logits, cache = jax.device_get(results)
        return [logits, *(array[:, position, :, None] for array in jax.tree.leaves(cache))]

    twin = Twin(DecodeStep(gpt2.NAME), (token, position[None], *past))
    inputs = (cache, token, position)
    return Workload(gpt2.decode_step, gpt2.load(), inputs, twin, donated=1, compared=logits_and_new_rows)


def dinov2_small() -> Workload:
    inputs = (normal(1, 3, dinov2.IMAGE_SIZE, dinov2.IMAGE_SIZE),)
    return Workload(dinov2.encode, dinov2.load(), inputs, Twin(ImageEncoder(dinov2.NAME, dinov2.IMAGE_SIZE), inputs))


def mobilenet() -> Workload:
    network, inputs = flax_networks.MobileNet(), (normal(1, 224, 224, 3),)
    variables = flax_networks.random_variables(network, *inputs)
    return Workload(network.apply, variables, inputs, Twin(MobileNet(variables), inputs))


def mlp_training_step() -> Workload:
    x, labels = normal(128, 784), np.arange(128, dtype=np.int32) % 10
    params = flax_networks.random_variables(flax_networks.MLP(), x)
    with jax.default_device(jax.devices("cpu")[0]):
        state = jax.device_get((params, flax_networks.OPTIMIZER.init(params)))

    def loss_and_gradients(results: Any) -> Any:
        # Not the weights: Adam's first update is the gradient's sign, which rounding may flip near zero.
        loss, (_, optimizer_state) = results
        return loss, optax.tree.get(optimizer_state, "mu")

    return Workload(flax_networks.train_step, state, (x, labels), donated=0, compared=loss_and_gradients)


def lstm() -> Workload:
    network, x = flax_networks.LSTM(), normal(16, 100, 64)
    return Workload(network.apply, flax_networks.random_variables(network, x), (x,))


# Functions, so that only the chosen workloads are downloaded and held in memory.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet18": resnet18,
    "minilm": minilm_128_tokens,
    "gpt2-decode": gpt2_decode_step,
    "dinov2": dinov2_small,
    "mobilenet": mobilenet,
    "train-step": mlp_training_step,
    "lstm": lstm,
}
