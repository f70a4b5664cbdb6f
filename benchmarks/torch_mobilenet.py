"""The depthwise network of flax_networks.py in PyTorch, built from its Flax variables."""

from typing import Any

import numpy as np
import torch
from torch import nn

from flax_networks import MOBILENET_BLOCKS


def conv_norm(variables: Any, index: int, stride: int = 1, depthwise: bool = False) -> nn.Module:
    params, stats = (variables[kind][f"ConvNorm_{index}"] for kind in ("params", "batch_stats"))
    kernel = params["Conv_0"]["kernel"].transpose(3, 2, 0, 1)
    outputs, inputs, size, _ = kernel.shape
    groups = outputs if depthwise else 1
    conv = nn.Conv2d(inputs * groups, outputs, size, stride, size // 2 if stride == 1 else 0, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    fill(conv, weight=kernel)
    fill(norm, weight=params["BatchNorm_0"]["scale"], bias=params["BatchNorm_0"]["bias"])
    fill(norm, running_mean=stats["BatchNorm_0"]["mean"], running_var=stats["BatchNorm_0"]["var"])
    # With a stride, Flax pads only the far edges. The converter folds this padding into the convolution.
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)) if stride > 1 else nn.Identity(), conv, norm)


def fill(module: nn.Module, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        getattr(module, name).data.copy_(torch.from_numpy(array))


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class MobileNet(nn.Module):
    def __init__(self, variables: Any) -> None:
        super().__init__()
        index = iter(range(len(variables["batch_stats"])))  # Flax numbers layers in the order of their creation
        self.features = nn.Sequential(conv_norm(variables, next(index), stride=2), nn.ReLU6())
        inputs = 32
        for expansion, outputs, stride in MOBILENET_BLOCKS:
            layers = [conv_norm(variables, next(index)), nn.ReLU6()] if expansion > 1 else []
            layers += [conv_norm(variables, next(index), stride, depthwise=True), nn.ReLU6()]
            layers += [conv_norm(variables, next(index))]
            self.features.append(Residual(*layers) if stride == 1 and inputs == outputs else nn.Sequential(*layers))
            inputs = outputs
        self.features.extend([conv_norm(variables, next(index)), nn.ReLU6(), nn.AdaptiveAvgPool2d(1)])

        dense = variables["params"]["Dense_0"]
        self.classifier = nn.Linear(*dense["kernel"].shape)
        fill(self.classifier, weight=dense["kernel"].T, bias=dense["bias"])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(image.permute(0, 3, 1, 2)).flatten(1))
