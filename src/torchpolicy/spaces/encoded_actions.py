"""Actions as inputs of a model."""

from collections.abc import Mapping

import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.spaces.distributions import BoxDistribution
from torchpolicy.spaces.leaves import Leaves, as_tensors, nearest_zero
from torchpolicy.spaces.observations import OneHot


class ActionEncoder(nn.Module):
    """One-hot, or rescaled to [-1, 1]."""

    def __init__(self, prefix: str, space: spaces.Space) -> None:
        super().__init__()
        self.leaves = Leaves(prefix, space)
        self._parts = {
            name: BoxDistribution(leaf.space) if leaf.is_box else OneHot(leaf.space)
            for name, leaf in self.leaves.items()
        }
        self.parts = nn.ModuleList(self._parts.values())
        self.size = self(as_tensors(nearest_zero(self.leaves, 1))).shape[1]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        encoded = [
            part.from_env(inputs[name]) if isinstance(part, BoxDistribution) else part(inputs[name])
            for name, part in self._parts.items()
        ]
        return torch.cat(encoded, dim=1)


class PreviousAction(ActionEncoder):
    """Before an episode's first step, it is the action nearest zero."""

    at_start: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__("prev_action", space)
        at_start = self(as_tensors(nearest_zero(self.leaves, 1)))
        self.register_buffer("at_start", at_start, persistent=False)

    def encode(self, inputs: Mapping[str, Tensor], episode_start: Tensor | None) -> Tensor:
        features: Tensor = self(inputs)
        if episode_start is None:
            return features
        return torch.where(episode_start.unsqueeze(1), self.at_start, features)
