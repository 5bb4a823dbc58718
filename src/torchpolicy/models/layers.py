"""Building blocks. On-policy methods prefer orthogonal initial weights (Engstrom et al. 2020)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


def orthogonal[Layer: (nn.Linear, nn.Conv2d)](layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def mlp(sizes: list[int], activation: str, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [orthogonal(nn.Linear(inputs, outputs)), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(sizes[-2], sizes[-1]), output_gain))


def plain_mlp(
    sizes: list[int], activation: str, layer_norm: bool, output_gain: float
) -> nn.Sequential:
    """With torch's own initial weights, which off-policy methods use."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        norm = [nn.LayerNorm(outputs)] if layer_norm else []
        layers += [nn.Linear(inputs, outputs), *norm, ACTIVATIONS[activation]()]
    last = nn.Linear(sizes[-2], sizes[-1])
    for parameter in last.parameters():
        parameter.detach().mul_(output_gain)
    return nn.Sequential(*layers, last)


class Encoders(nn.ModuleList):
    """A CNN for each image of an encoded observation. Vectors pass as they are."""

    def __init__(self, space: Any) -> None:
        shapes: list[Any] = [
            box.shape for box in (space.values() if isinstance(space, Dict) else [space])
        ]
        encoders = [cnn(*shape) if shape[1:] else (nn.Identity(), shape[0]) for shape in shapes]
        super().__init__(encoder for encoder, _ in encoders)
        self.sizes = [size for _, size in encoders]

    def joined(self, obs: Tensor | dict[str, Tensor], order: Sequence[int] | None = None) -> Tensor:
        leaves = obs.values() if isinstance(obs, dict) else [obs]
        features: list[Tensor] = [f(leaf) for f, leaf in zip(self, leaves, strict=True)]
        features = features if order is None else [features[index] for index in order]
        return torch.cat(features, dim=-1) if len(features) > 1 else features[0]


def cnn(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """An image encoder and the size of its output. From 36 pixels up it is Mnih et al. 2015's."""
    if min(height, width) >= 36:
        convolutions, size = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
    else:
        stride = 2 if max(height, width) > 12 else 1
        convolutions, size = [(16, 3, stride, 1), (32, 3, 2, 1)], 128
    layers: list[nn.Module] = []
    for filters, kernel, stride, padding in convolutions:
        layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride, padding)), nn.ReLU(True)]
        channels = filters
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    dense = orthogonal(nn.Linear(channels * height * width, size))
    layers.insert(-1, nn.Flatten())  # so that the last ReLU and its gradient have one layout
    return nn.Sequential(*layers, dense, nn.ReLU()), size
