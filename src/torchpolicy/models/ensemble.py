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
