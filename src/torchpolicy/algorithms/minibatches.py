"""Epochs over a rollout."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.algorithms.kl_limit import movement, next_rate_limit
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Workload
from torchpolicy.devices import draws_on
from torchpolicy.errors import UserError
from torchpolicy.experience.advantages import Discounts
from torchpolicy.experience.rollout import Rollout, RolloutSettings
from torchpolicy.policy.learner import Gradient, Rows
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.seeding import Stream


class EpochLoss(Discounts):
    target_kl: PositiveFloat | None = None
    max_kl: PositiveFloat | None = None


class EpochSettings(RolloutSettings):
    loss: EpochLoss
    minibatch_size: PositiveInt | None = None
    epochs: PositiveInt = 1
    workers: Annotated[PositiveInt, Field(le=256)] | Literal["auto"] = 1

    may_change: ClassVar[tuple[str, ...]] = (
        *RolloutSettings.may_change,
        "epochs",
        "minibatch_size",
        "workers",
    )

    def updates_per_rollout(self, config: Config) -> int:
        size = self.rollout_size(config)
        return self.epochs * math.ceil(size / (self.minibatch_size or size))

    def check(self, config: Config) -> None:
        super().check(config)
        check_sequences_fit(config, self.minibatch_size)
        if self.workers != "auto" and self.workers > 1 and not config.traits.divides_work:
            raise UserError(f"workers has no effect with loss={config.loss.algorithm}. Remove it.")

    def workload(self, config: Config) -> Workload:
        work = super().workload(config)
        return work._replace(rows=min(self.minibatch_size or work.rows, work.rows))


def check_sequences_fit(config: Config, minibatch_size: int | None) -> None:
    if (length := config.model.sequence_length) and length > (minibatch_size or length):
        raise UserError(f"model.sequence_length={length} must not exceed minibatch_size.")


def sequences_of(policy: TorchPolicy, rollout: Rollout, most_rows: int | None = None) -> np.ndarray:
    """The rollout's rows for a recurrent model, [sequences, steps], so that none needs padding."""
    length = rollout.size // rollout.env.total
    divisors = [n for n in range(1, min(length, most_rows or length) + 1) if length % n == 0]
    nearest = min(divisors, key=lambda n: (n < 8, abs(math.log(n / 32))))
    by_env = np.arange(rollout.size).reshape(length, -1).T
    return by_env.reshape(-1, policy.config.model.sequence_length or nearest)


def near_equal_parts(units: np.ndarray, rows_at_most: int) -> list[np.ndarray]:
    """So that no minibatch is left with a row or two. A unit is a row, or a sequence of rows."""
    count = math.ceil(len(units) / (rows_at_most // units[0].size))
    return np.array_split(units, count) if count > 1 else [units]


def _kl_of(gradient: Gradient) -> float:
    return gradient.statistics[gradient.tags.index("policy/kl")]


class Minibatches:
    def __init__(self, algorithm: Algorithm, rollout: Rollout) -> None:
        policy, self._ranks = algorithm.policy, algorithm.setup.ranks
        self._settings: EpochSettings = algorithm.settings
        self.rng = np.random.default_rng(algorithm.seed(Stream.MINIBATCHES))
        size = self._settings.minibatch_size or rollout.size
        self._units: np.ndarray = np.arange(rollout.size)  # what gets shuffled
        if policy.is_recurrent():
            self._units = sequences_of(policy, rollout, size)
        self._shuffled = self._units.copy()
        self._parts = near_equal_parts(self._shuffled, size)
        self._rows: list[Rows] = [*self._parts]
        self._shares: list[float | None] = [None] * len(self._parts)
        self._on_device: tuple[Tensor, Tensor] | None = None  # `_units` and `_shuffled`
        device = rollout.batch["logits"].device
        if self._ranks.workers > 1:
            for index, part in enumerate(self._parts):
                own, self._shares[index] = self._ranks.part_of(len(part))
                self._rows[index] = part[own]
        elif self._parts[0].shape == (rollout.size,):
            self._rows = [None]
        elif self._ranks.size == 1 and draws_on(device, rollout.size):
            units = torch.tensor(self._units, device=device)
            self._on_device = units, (shuffled := units.clone())
            self._rows = [*shuffled.split([*map(len, self._parts)])]
        self._batch = dict(rollout.batch)
        if self._ranks.size > 1 and policy.config.loss.options.get("normalize_advantages"):
            self._batch["advantage_moments"] = torch.ones(2, dtype=torch.float32)
        self._learner = algorithm.learner_on(self._batch, self._rows)

    def learn(self, timestep: int) -> None:
        limit, updater = self._settings.loss.max_kl, self._learner.updater
        if limit is None:
            updater.rate_limit = math.inf  # a resume may have removed it
        kls: list[float] = []
        for _ in range(self._settings.epochs):
            if not self._take_epoch(timestep, kls):
                break
            if limit is not None and movement(kls, len(self._rows)) > 2 * limit:
                break
        if limit is not None:
            if len(kls) == 1:  # none has followed a step
                kls.append(_kl_of(self._learner.gradient(timestep, self._rows[0], self._shares[0])))
            moved = movement(kls, len(self._rows))
            updater.rate_limit = next_rate_limit(updater.rate(timestep, 1.0), moved, limit)

    def _take_epoch(self, timestep: int, kls: list[float]) -> bool:
        """Adds to `kls` that of each minibatch. False if `target_kl` has ended it."""
        learner, limit = self._learner, self._settings.loss.target_kl
        if len(self._parts) > 1:
            self._shuffle()
        shared = self._advantage_moments() if "advantage_moments" in self._batch else None
        for index, rows in enumerate(self._rows):
            if shared is not None:
                self._batch["advantage_moments"].copy_(shared[index])
            gradient = learner.gradient(timestep, rows, self._shares[index])
            if "policy/kl" in gradient.tags:
                kls.append(_kl_of(gradient))
                if limit is not None and len(kls) > 1 and kls[-1] > 1.5 * limit:
                    return False
            learner.apply_and_log(gradient, timestep)
        return True

    def _shuffle(self) -> None:
        """In place, since the minibatches' rows are views."""
        if self._on_device is None:
            self._shuffled[...] = self.rng.permutation(self._units)
        else:
            units, shuffled = self._on_device
            shuffled.copy_(units[torch.randperm(len(units), device=units.device)])

    def _advantage_moments(self) -> Tensor:
        """The mean and deviation of each minibatch, over all the ranks' parts of it."""
        values = self._batch["advantages"].numpy(force=True)[self._shuffled.ravel()].astype(float)
        sizes = np.array([part.size for part in self._parts])
        sums = np.stack([sizes, *np.add.reduceat([values, values**2], sizes.cumsum() - sizes, 1)])
        if self._ranks.replicas > 1:  # a worker has every row already
            self._ranks.add_up(torch.from_numpy(sums))
        count, total, squares = sums
        variance = (squares - total**2 / count).clip(min=0) / (count - 1).clip(min=1)
        return torch.from_numpy(np.stack([total / count, np.sqrt(variance)], axis=1))
