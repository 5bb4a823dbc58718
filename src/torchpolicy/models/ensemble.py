"""Several MLPs of one shape, run as one batched product for each layer."""

from itertools import pairwise

import torch
from torch import Tensor, nn


class Ensemble(nn.Module):
    def __init__(self, members: int, sizes: list[int]) -> None:
        super().__init__()
        self.members = members
        self.weights = nn.ParameterList(
            torch.randn(members, inputs, outputs) / inputs**0.5
            for inputs, outputs in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, size) for size in sizes[1:])

    def forward(self, rows: Tensor) -> Tensor:
        """From [members, B, inputs], or [B, inputs] for all alike, to [members, B, outputs]."""
        rows = rows.expand(self.members, -1, -1)
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            rows = torch.baddbmm(bias, nn.functional.silu(rows) if index else rows, weight)
        return rows


class NormedEnsemble(Ensemble):
    """With ReLU, torch's own initial weights, and optionally layer norm, as critics want."""

    def __init__(self, members: int, sizes: list[int], layer_norm: bool) -> None:
        super().__init__(members, sizes)
        for inputs, *layer in zip(sizes, self.weights, self.biases, strict=False):
            for parameter in layer:
                nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5)
        normed = sizes[1:-1] if layer_norm else []
        self.gains = nn.ParameterList(torch.ones(members, 1, size) for size in normed)
        self.shifts = nn.ParameterList(torch.zeros(members, 1, size) for size in normed)

    def forward(self, rows: Tensor, learns: bool = True) -> Tensor:
        """Unless it `learns`, its weights take no gradient."""
        weights, biases, gains, shifts = (
            [parameter if learns else parameter.detach() for parameter in each]
            for each in (self.weights, self.biases, self.gains, self.shifts)
        )
        rows = torch.baddbmm(biases[0], rows.expand(self.members, -1, -1), weights[0])
        for index, (weight, bias) in enumerate(zip(weights[1:], biases[1:], strict=True)):
            if gains:
                rows = nn.functional.layer_norm(rows, rows.shape[-1:])
                rows = torch.addcmul(shifts[index], rows, gains[index])
            rows = torch.baddbmm(bias, rows.relu(), weight)
        return rows
