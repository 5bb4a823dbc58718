"""The previous action as an input of the model."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.spaces.distributions import BoxDistribution
from torchpolicy.spaces.leaves import Arrays, Leaves, categories
from torchpolicy.spaces.observations import OneHot


class PreviousAction(nn.Module):
    """One-hot or rescaled to [-1, 1]. Before an episode's first step, the action nearest zero."""

    at_start: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.leaves = Leaves("prev_action", space)
        self.parts = nn.ModuleList(
            BoxDistribution(leaf.space)
            if isinstance(leaf.space, spaces.Box)
            else OneHot(leaf.space)
            for leaf in self.leaves.values()
        )
        at_start = self({name: torch.tensor(x) for name, x in self.initial(1).items()}, None)
        self.register_buffer("at_start", at_start, persistent=False)
        self.shape = (at_start.shape[1],)

    def initial(self, rows: int) -> Arrays:
        arrays = self.leaves.zeros(rows)
        for name, leaf in self.leaves.items():
            if isinstance(leaf.space, spaces.Box):
                low, high = leaf.space.low, leaf.space.high
            else:
                counts, low = (array.reshape(leaf.shape) for array in categories(leaf.space))
                high = low + counts - 1
            arrays[name][...] = np.clip(0, low, high)
        return arrays

    def forward(self, inputs: Mapping[str, Tensor], episode_start: Tensor | None) -> Tensor:
        encoded = [
            part.from_env(inputs[name]) if isinstance(part, BoxDistribution) else part(inputs[name])
            for name, part in zip(self.leaves, self.parts, strict=True)
        ]
        features = torch.cat(encoded, dim=1)
        if episode_start is None:
            return features
        return torch.where(episode_start.unsqueeze(1), self.at_start, features)
