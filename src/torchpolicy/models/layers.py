"""Building blocks, initialised orthogonally as on-policy methods prefer (Engstrom et al. 2020)."""

import math
from itertools import pairwise
from typing import TypeVar

from torch import nn

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def mlp(sizes: list[int], activation: str, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [orthogonal(nn.Linear(inputs, outputs)), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(sizes[-2], sizes[-1]), output_gain))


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
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU()), size
