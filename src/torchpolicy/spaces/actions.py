"""The distribution over a whole action space: one independent part for each leaf."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.spaces.distributions import (
    MASKED_LOGIT,
    BoxDistribution,
    Categorical,
    Distribution,
    Gaussian,
)
from torchpolicy.spaces.leaves import Arrays, Leaves, Tensors

RANDOM = "random"  # before the name of the noise for `uniform`


class ActionDistribution(nn.Module):
    """Reads and writes named tensors: for a leaf `action.arm`, also `sample.arm`, `noise.arm`."""

    def __init__(
        self, space: spaces.Space, continuous: Callable[[spaces.Box], Distribution]
    ) -> None:
        super().__init__()
        self._parts = {
            suffix: continuous(leaf.space) if leaf.is_box else Categorical(leaf.space)
            for suffix, leaf in Leaves("", space).items()
        }
        self.parts = nn.ModuleList(self._parts.values())
        self.num_outputs = sum(part.num_outputs for part in self._parts.values())

    def _split(self, outputs: Tensor) -> Iterator[tuple[str, Distribution, Tensor]]:
        sizes = [part.num_outputs for part in self._parts.values()]
        shares = outputs.split(sizes, dim=-1) if len(sizes) > 1 else [outputs]
        return zip(self._parts, self._parts.values(), shares, strict=True)

    def mask(self, outputs: Tensor, legal: Tensor) -> Tensor:
        shares, start = [], 0
        for _, part, share in self._split(outputs):
            if isinstance(part, Categorical):
                flags = legal[:, start : start + part.num_outputs]
                share = torch.where(flags, share, MASKED_LOGIT)
                start += part.num_outputs
            shares.append(share)
        return torch.cat(shares, dim=-1) if len(shares) > 1 else shares[0]

    def noise(self, rng: np.random.Generator, *shape: int) -> Arrays:
        return {
            f"noise{suffix}": part.noise(rng, shape).astype(np.float32)
            for suffix, part in self._parts.items()
        }

    def redraw(self, tensors: Tensors) -> bool:
        """Puts new `noise` in place, from torch's generator. False if a part has no such way."""
        if known := all(type(part) in (Categorical, Gaussian) for part in self.parts):
            for suffix, part in self._parts.items():
                if isinstance(part, Gaussian):
                    tensors[f"noise{suffix}"].normal_()
                else:
                    tensors[f"noise{suffix}"].exponential_().log_().neg_()  # Gumbel
        return known

    def choose(self, outputs: Tensor, inputs: Mapping[str, Tensor]) -> Tensors:
        """Samples if `inputs` holds noise, and otherwise takes the most likely action."""
        chosen = {}
        for suffix, part, share in self._split(outputs):
            noise = inputs.get(f"noise{suffix}")
            sample = part.mode(share) if noise is None else part.sample(share, noise)
            chosen[f"sample{suffix}"] = sample
            chosen[f"action{suffix}"] = part.to_env(sample)
        return chosen

    def uniform_noise(self, rng: np.random.Generator, *shape: int) -> Arrays:
        return {
            RANDOM + suffix: 2 * rng.random((*shape, part.size), np.float32) - 1
            if isinstance(part, BoxDistribution)
            else rng.random((*shape, part.num_outputs), np.float32)
            for suffix, part in self._parts.items()
        }

    def uniform(self, outputs: Tensor, inputs: Mapping[str, Tensor]) -> Tensors:
        """From `uniform_noise`: actions drawn evenly from those that `outputs` has not masked."""
        chosen = {}
        for suffix, part, share in self._split(outputs):
            noise = inputs[RANDOM + suffix]
            chosen[f"action{suffix}"] = (
                part.uniform(noise)
                if isinstance(part, BoxDistribution)
                else part.to_env(part.mode(noise.where(share > MASKED_LOGIT, share)))
            )
        return chosen

    def log_prob(self, outputs: Tensor, samples: Mapping[str, Tensor]) -> Tensor:
        terms = (part.log_prob(x, samples[f"sample{s}"]) for s, part, x in self._split(outputs))
        return reduce(torch.add, terms)

    def entropy(self, outputs: Tensor) -> Tensor:
        return reduce(torch.add, (part.entropy(share) for _, part, share in self._split(outputs)))

    def overshoot(self, outputs: Tensor) -> Tensor | None:
        terms = [part.overshoot(share) for _, part, share in self._split(outputs)]
        found = [term for term in terms if term is not None]
        return reduce(torch.add, found) if found else None

    def encode(self, samples: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([part.encode(samples[f"sample{s}"]) for s, part in self._parts.items()], 1)

    def encode_actions(self, actions: Mapping[str, Tensor]) -> Tensor:
        parts = self._parts.items()
        return torch.cat([part.encode_action(actions[f"action{s}"]) for s, part in parts], 1)

    def clipped(self, samples: Mapping[str, Tensor]) -> Tensors:
        parts = {f"sample{suffix}": part for suffix, part in self._parts.items()}
        return {name: part.from_env(part.to_env(samples[name])) for name, part in parts.items()}

    def from_env(self, actions: Mapping[str, Tensor], prefix: str) -> Tensors:
        return {f"sample{s}": part.from_env(actions[prefix + s]) for s, part in self._parts.items()}

    def unclipped(self, chosen: Mapping[str, Tensor]) -> Tensors:
        return {
            f"unclipped{suffix}": part.unclipped(chosen[f"sample{suffix}"])
            if isinstance(part, BoxDistribution)
            else chosen[f"action{suffix}"]
            for suffix, part in self._parts.items()
        }
