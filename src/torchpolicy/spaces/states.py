"""An env's state as a dynamics model sees it: the observation and the action mask."""

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.distributions import Categorical, torch_dtype
from torchpolicy.spaces.leaves import Leaf, Leaves, Spaces, Tensors
from torchpolicy.spaces.masks import MASK, MaskLayout
from torchpolicy.spaces.normalizer import Normalizer
from torchpolicy.spaces.observations import OneHot


def state_leaves(env: Spaces) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = dict(Leaves("obs", env.observation))
    masks = MaskLayout(env.observation, env.action)
    for name in masks.observed:  # flags, even if they are declared as a Box
        leaves[name] = leaves[name]._replace(space=spaces.MultiBinary(leaves[name].shape))
    if env.masked:
        leaves[MASK] = Leaf((), spaces.MultiBinary(masks.size), (masks.size,), np.dtype(bool))
    return leaves


class States(nn.Module):
    """Box leaves form one vector, whose change is regressed. The other leaves are classified."""

    def __init__(self, env: Spaces) -> None:
        super().__init__()
        self.leaves = state_leaves(env)
        self._boxes = {name: leaf for name, leaf in self.leaves.items() if leaf.is_box}
        self._sizes = [math.prod(leaf.shape) for leaf in self._boxes.values()]
        self.size = sum(self._sizes)
        # Wide types are centred before they are narrowed, or a large offset would eat their digits.
        fits = all(np.can_cast(leaf.dtype, np.float32) for leaf in self._boxes.values())
        self.dtype = torch.float32 if fits else torch.float64
        self.normalizer = Normalizer(self.size, self.dtype)
        others = {name: leaf.space for name, leaf in self.leaves.items() if not leaf.is_box}
        self._choices = {name: Categorical(space) for name, space in others.items()}
        self._one_hots = {name: OneHot(space) for name, space in others.items()}
        self.parts = nn.ModuleList([*self._choices.values(), *self._one_hots.values()])
        self.num_logits = sum(part.num_outputs for part in self._choices.values())

    def bounds(self) -> np.ndarray:
        """Of the vector, [2, size]."""
        boxes = [leaf.space for leaf in self._boxes.values()]
        pairs = [np.stack([box.low.ravel(), box.high.ravel()]) for box in boxes]
        return np.concatenate([np.zeros((2, 0)), *pairs], axis=1)

    def vector(self, rows: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        first = rows[prefix + next(iter(self.leaves))]
        parts = [rows[prefix + name].reshape(len(first), -1).to(self.dtype) for name in self._boxes]
        return _joined(parts or [first.new_zeros((len(first), 0), dtype=self.dtype)])

    def features(self, rows: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """[B, size + num_logits]."""
        vector = self.normalizer(self.vector(rows, prefix)).clamp(-10.0, 10.0).float()
        return _joined([vector, *(f(rows[prefix + name]) for name, f in self._one_hots.items())])

    def noise(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        drawn = {f"noise.{name}": x.noise(rng, (rows,)) for name, x in self._choices.items()}
        return {name: noise.astype(np.float32) for name, noise in drawn.items()}

    def decode(self, vector: Tensor, logits: Tensor, noise: Mapping[str, Tensor]) -> Tensors:
        """The next state's leaves. Without `noise`, each choice takes its most likely value."""
        decoded = {}
        for name, part in zip(self._boxes, vector.split(self._sizes or [0], dim=1), strict=False):
            decoded[name] = part if self.leaves[name].dtype.kind == "f" else part.round()
        for name, choice, share in self._split(logits):
            drawn = noise.get(f"noise.{name}")
            sample = choice.mode(share) if drawn is None else choice.sample(share, drawn)
            decoded[name] = choice.to_env(sample)
        return {
            NEXT + name: decoded[name].reshape(-1, *leaf.shape).to(torch_dtype(leaf.dtype))
            for name, leaf in self.leaves.items()
        }

    def cross_entropy(self, logits: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        """The cross-entropy of the next state's choices, [B]."""
        terms = [
            -choice.log_prob(share, choice.from_env(rows[NEXT + name]))
            # An episode's last state comes without a mask.
            * (~(rows["terminated"] | rows["truncated"]) if name == MASK else 1)
            for name, choice, share in self._split(logits)
        ]
        return reduce(torch.add, terms)

    def probabilities(self, logits: Tensor) -> Tensor:
        return _joined([choice.probabilities(share) for _, choice, share in self._split(logits)])

    def _split(self, logits: Tensor) -> list[tuple[str, Categorical, Tensor]]:
        shares = logits.split([part.num_outputs for part in self._choices.values()] or [0], dim=-1)
        return list(zip(self._choices, self._choices.values(), shares, strict=False))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]
