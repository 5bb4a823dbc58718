"""Epochs over a rollout."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import ALONE, Ranks
from torchpolicy.runs.metrics import Tally
from torchpolicy.training import plan
from torchpolicy.training.gradients import Gradients, near_equal_parts
from torchpolicy.training.rollout import Rollout


class Minibatches:
    def __init__(
        self, policy: TorchPolicy, rollout: Rollout, mode: Mode, seed: int, ranks: Ranks = ALONE
    ) -> None:
        self._policy, config = policy, policy.config
        self.rng = np.random.default_rng(seed)
        # What gets shuffled: the rows, or the sequences of each env.
        self._units: np.ndarray = np.arange(rollout.size)
        if policy.is_recurrent():
            by_env = self._units.reshape(config.rollout_length, -1).T
            self._units = by_env.reshape(-1, plan.sequence_length(policy))
        self._shuffled = self._units.copy()
        self._parts = near_equal_parts(self._shuffled, config.minibatch_size or rollout.size)
        self._ranks, self._batch = ranks, dict(rollout.batch)
        if ranks.size > 1 and config.loss.options.get("normalize_advantages"):
            self._batch["advantage_moments"] = torch.ones(2, dtype=torch.float32)
        self._gradients = Gradients(policy, self._batch, self._parts, mode, ranks)
        self.tags = (*self._gradients.tags, "grad/global_norm")
        if config.loss.target_kl is not None and "policy/kl" not in self.tags:
            raise UserError("loss.target_kl needs a loss that reports the statistic policy/kl.")

    @property
    def mode(self) -> Mode:
        return self._gradients.mode

    def learn(self, timestep: int, tally: Tally) -> int:
        """Takes all the epochs' steps, and returns how many."""
        config, updates = self._policy.config, 0
        limit = config.loss.target_kl or 0
        for _ in range(config.epochs):
            for gradient, statistics in self.gradients(timestep):
                if limit and updates and statistics[self.tags.index("policy/kl")] > 1.5 * limit:
                    return updates
                statistics.append(self._policy.updater.apply(gradient, timestep))
                tally.add(self.tags, statistics)
                updates += 1
        return updates

    def gradients(self, timestep: int) -> Iterator[tuple[Tensor, list[float]]]:
        """One epoch. Each gradient is computed when asked for, with the weights of that moment."""
        if len(self._parts) > 1:
            self._shuffled[...] = self.rng.permutation(self._units)  # the parts are views of it
        shared = self._advantage_moments() if "advantage_moments" in self._batch else None
        for index, rows in enumerate(self._parts):
            if shared is not None:
                self._batch["advantage_moments"].copy_(shared[index])
            outputs = self._gradients.compute(rows, timestep)
            yield outputs["gradient"], outputs["statistics"].tolist()

    def _advantage_moments(self) -> Tensor:
        """The mean and deviation of each minibatch, over all the ranks' parts of it."""
        parts = [self._batch["advantages"][rows.ravel()].double() for rows in self._parts]
        sums = torch.tensor(
            [[len(x), x.sum(), x.square().sum()] for x in parts], dtype=torch.float64
        )
        count, total, squares = self._ranks.add_up(sums).T
        variance = (squares - total.square() / count).clamp(min=0) / (count - 1)
        return torch.stack([total / count, variance.sqrt()], dim=1)
