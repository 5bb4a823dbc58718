"""Distributions over one leaf of an action space.

A *sample* is an action in the distribution's own units, [B, size] and unclipped. Log-probabilities
are of samples; `to_env` makes a sample legal.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.spaces.leaves import categories
from torchpolicy.spaces.observations import check_category_count

# Finite, so that a masked action adds 0 x finite to the entropy rather than NaN.
MASKED_LOGIT = -1e30
LOG_STD_RANGE, SQUASHED_LOG_STD_RANGE = (-7.0, 4.0), (-5.0, 2.0)
NEAR_BOUND = 0.995  # the largest action that a mean gives with `mean_is_action`


class Distribution(nn.Module):
    """`outputs` is this leaf's share of the model's outputs, [B, num_outputs]."""

    num_outputs: int

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """All the randomness that `sample` needs, [*shape, ...], drawn once per rollout."""
        raise NotImplementedError

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        raise NotImplementedError

    def mode(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def overshoot(self, outputs: Tensor) -> Tensor | None:
        """The squared distance by which the mode lies beyond the bounds, if it can."""
        return None

    def to_env(self, sample: Tensor) -> Tensor:
        raise NotImplementedError

    def from_env(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, sample: Tensor) -> Tensor:
        """As an input of a network, [B, size]."""
        return sample

    def encode_action(self, action: Tensor) -> Tensor:
        """The same for an action in the env's units."""
        return self.encode(self.from_env(action))


class Categorical(Distribution):
    """Independent choices: one for Discrete, several for MultiDiscrete and MultiBinary."""

    starts: Tensor
    columns: Tensor
    padding: Tensor
    unpadded: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        check_category_count(space)
        counts, starts = categories(space)
        self.num_outputs = int(counts.sum())
        self._shape, self._dtype = space.shape or (), torch_dtype(space.dtype)
        self._table = (len(counts), int(counts.max()))
        padding = np.arange(counts.max()) >= counts[:, None]
        self._ragged, self._shifted = bool(padding.any()), bool(starts.any())
        columns = np.cumsum(~padding.ravel()) - 1
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("padding", torch.tensor(padding.ravel()), persistent=False)
        self.register_buffer("unpadded", torch.tensor(np.flatnonzero(~padding)), persistent=False)

    def _logits(self, outputs: Tensor) -> Tensor:
        """[B, choices, values], with short choices padded by impossible values."""
        if self._ragged:
            outputs = outputs.index_select(1, self.columns).masked_fill(self.padding, MASKED_LOGIT)
        return outputs.reshape(-1, *self._table)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=shape + self._table)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (self._logits(outputs) + noise).argmax(-1)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(-1)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        chosen = self._logits(outputs).log_softmax(-1).gather(-1, sample.unsqueeze(-1))
        return chosen.sum((1, 2)) if self._table[0] > 1 else chosen.reshape(-1)

    def encode(self, sample: Tensor) -> Tensor:
        values = torch.arange(self._table[1], device=sample.device)
        one_hot = (sample.unsqueeze(-1) == values).flatten(1).float()
        return one_hot.index_select(1, self.unpadded) if self._ragged else one_hot

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).softmax(-1).flatten(1)

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = self._logits(outputs).log_softmax(-1)
        # Clamped, or the huge log of a masked action could overflow in the backward pass.
        return -(log_probs.exp() * log_probs.clamp(min=-100.0)).sum((1, 2))

    def to_env(self, sample: Tensor) -> Tensor:
        action = sample + self.starts if self._shifted else sample
        return action.reshape(-1, *self._shape).to(self._dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return action.reshape(-1, self._table[0]).long() - self.starts


class BoxDistribution(Distribution):
    """Base of continuous distributions. Samples of -1 and 1 are the space's bounds."""

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self._shape, self._dtype = space.shape, torch_dtype(space.dtype)
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        # Envs often write "unbounded" as the largest number of their type.
        has_low, has_high = low > -1e18, high < 1e18
        finite_low, finite_high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        bounded = has_low & has_high
        center = np.where(bounded, (finite_low + finite_high) / 2, np.clip(0, low, high))
        radius = np.where(bounded & (high > low), (finite_high - finite_low) / 2, 1)
        dtype = torch.float32 if space.dtype == np.float32 else torch.float64
        for name, value in {"low": low, "high": high, "center": center, "radius": radius}.items():
            self.register_buffer(name, torch.tensor(value, dtype=dtype), persistent=False)

    def to_env(self, sample: Tensor) -> Tensor:
        action = torch.addcmul(self.center, sample.to(self.center.dtype), self.radius)
        if not self._dtype.is_floating_point:
            action = action.round()
        return action.clamp(self.low, self.high).reshape(-1, *self._shape).to(self._dtype)

    def from_env(self, action: Tensor) -> Tensor:
        flat = action.reshape(-1, self.size).to(self.center.dtype)
        return ((flat - self.center) / self.radius).float()

    def uniform(self, noise: Tensor) -> Tensor:
        """An action in the env's units, from noise between -1 and 1."""
        # Half a step wider for integers, or rounding would halve the chance of each bound.
        wider = noise if self._dtype.is_floating_point else noise * (1 + 0.5 / self.radius)
        return BoxDistribution.to_env(self, wider)

    def unclipped(self, sample: Tensor) -> Tensor:
        """The sample in the env's units: what `from_env` turns back into the same sample."""
        return (self.center + sample * self.radius).reshape(-1, *self._shape)


class Gaussian(BoxDistribution):
    """Diagonal, with a standard deviation that does not depend on the observation."""

    lowest: Tensor  # the bounds, as samples
    highest: Tensor

    def __init__(self, space: spaces.Box, init_log_std: float = 0.0, learns: bool = True) -> None:
        super().__init__(space)
        self.num_outputs = self.size
        self.log_std = nn.Parameter(torch.full((self.size,), float(init_log_std)), learns)
        for name, bound in {"lowest": self.low, "highest": self.high}.items():
            self.register_buffer(name, super().from_env(bound), persistent=False)

    def _log_std(self) -> Tensor:
        return self.log_std.clamp(*LOG_STD_RANGE)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self.size))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(outputs, noise, self._log_std().exp())

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self._log_std()
        distance = ((sample - outputs) / log_std.exp()).square().sum(-1)
        return -0.5 * distance - (log_std.sum() + 0.5 * self.size * math.log(2 * math.pi))

    def entropy(self, outputs: Tensor) -> Tensor:
        total = self._log_std().sum() + 0.5 * self.size * math.log(2 * math.pi * math.e)
        return total.expand(outputs.shape[0])

    def overshoot(self, outputs: Tensor) -> Tensor:
        mode = self.mode(outputs)
        return (mode - mode.detach().clamp(self.lowest, self.highest)).square().sum(-1)


class GaussianMixture(Gaussian):
    """The outputs are each component's mean, and then the logits of their weights (Bishop 1994)."""

    def __init__(
        self, space: spaces.Box, components: int, init_log_std: float = 0.0, learns: bool = True
    ) -> None:
        super().__init__(space)
        self._table = components, self.size
        self.num_outputs = components * (self.size + 1)
        self.log_std = nn.Parameter(torch.full(self._table, float(init_log_std)), learns)
        # Components that began alike would get the same gradients, and never part.
        places = torch.linspace(-0.75, 0.75, components)
        self.offsets = nn.Parameter(places[torch.rand(self._table).argsort(0)])

    def _means(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.offsets.numel()].reshape(-1, *self._table) + self.offsets

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.offsets.numel() :]

    def _of_highest(self, scores: Tensor, values: Tensor) -> Tensor:
        is_highest = scores.argmax(1, True) == torch.arange(self._table[0], device=scores.device)
        return (values * is_highest.unsqueeze(2)).sum(1)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        choice = rng.gumbel(size=(*shape, self._table[0]))
        return np.concatenate([super().noise(rng, shape), choice], axis=-1)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        samples = self._means(outputs) + noise[:, None, : self.size] * self._log_std().exp()
        return self._of_highest(self._logits(outputs) + noise[:, self.size :], samples)

    def mode(self, outputs: Tensor) -> Tensor:
        """The mean of the heaviest component."""
        return self._of_highest(self._logits(outputs), self._means(outputs))

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self._log_std()
        distance = ((sample.unsqueeze(1) - self._means(outputs)) / log_std.exp()).square().sum(2)
        each = self._logits(outputs).log_softmax(1) - 0.5 * distance - log_std.sum(1)
        return each.logsumexp(1) - 0.5 * self.size * math.log(2 * math.pi)

    def entropy(self, outputs: Tensor) -> Tensor:
        """An upper bound, which is exact where the components do not overlap."""
        log_weights = self._logits(outputs).log_softmax(1)
        each = self._log_std().sum(1) + 0.5 * self.size * math.log(2 * math.pi * math.e)
        return (log_weights.exp() * (each - log_weights)).sum(1)


class SquashedGaussian(BoxDistribution):
    """The tanh of a Gaussian whose deviation is an output too (Haarnoja et al. 2018).

    Its samples are those before the tanh, from which the log-probability stays exact at the bounds.
    With `mean_is_action`, an output is the most likely action itself, as a `Gaussian`'s is.
    """

    def __init__(self, space: spaces.Box, mean_is_action: bool = False) -> None:
        super().__init__(space)
        self.num_outputs, self._mean_is_action = 2 * self.size, mean_is_action

    def mode(self, outputs: Tensor) -> Tensor:
        mean = outputs[:, : self.size]
        if not self._mean_is_action:
            return mean
        return (mean + (mean.clamp(-NEAR_BOUND, NEAR_BOUND) - mean).detach()).atanh()

    def log_std(self, outputs: Tensor) -> Tensor:
        low, high = SQUASHED_LOG_STD_RANGE
        return (low + high) / 2 + (high - low) / 2 * outputs[:, self.size :].tanh()

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self.size), np.float32)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mode(outputs), noise, self.log_std(outputs).exp())

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self.log_std(outputs)
        distance = ((sample - self.mode(outputs)) / log_std.exp()).square()
        return (-0.5 * (distance + math.log(2 * math.pi)) - log_std - _log_slope(sample)).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """An estimate, with the tanh's slope at the mean: there is no closed form."""
        gaussian = self.log_std(outputs) + 0.5 * math.log(2 * math.pi * math.e)
        return (gaussian + _log_slope(self.mode(outputs))).sum(-1)

    def encode(self, sample: Tensor) -> Tensor:
        return sample.tanh()

    def encode_action(self, action: Tensor) -> Tensor:
        return super().from_env(action)

    def to_env(self, sample: Tensor) -> Tensor:
        return super().to_env(sample.tanh())

    def from_env(self, action: Tensor) -> Tensor:
        return super().from_env(action).clamp(-1 + 1e-6, 1 - 1e-6).atanh()

    def unclipped(self, sample: Tensor) -> Tensor:
        return super().unclipped(sample.tanh())


def _log_slope(values: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that is finite for any x."""
    size = values.abs()
    return 2 * (math.log(2) - size - (1 + (-2 * size).exp()).log())


def torch_dtype(dtype: np.dtype | None) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
