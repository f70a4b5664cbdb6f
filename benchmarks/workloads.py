"""What the benchmark runs: each workload is one network with the same weights, in JAX and in PyTorch."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from models import common, resnet
from torch_resnet import ResNet18


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]  # called as function(params, *inputs)
    params: Any
    inputs: tuple[np.ndarray, ...]
    torch_module: torch.nn.Module  # called as torch_module(*inputs)


def resnet18() -> Workload:
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)
    return Workload(resnet.resnet18, resnet.load(), (image,), ResNet18(common.checkpoint(resnet.NAME)))


# Functions, so that only the chosen workloads are downloaded and held in memory.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet18": resnet18,
}
