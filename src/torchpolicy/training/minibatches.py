"""Epochs over a rollout."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.metrics import Tally
from torchpolicy.training import plan
from torchpolicy.training.gradients import Gradients, near_equal_parts
from torchpolicy.training.rollout import Rollout


class Minibatches:
    def __init__(self, policy: TorchPolicy, rollout: Rollout, mode: Mode, seed: int) -> None:
        self._policy, config = policy, policy.config
        self.rng = np.random.default_rng(seed)
        # What gets shuffled: the rows, or the sequences of each env.
        self._units: np.ndarray = np.arange(rollout.size)
        if policy.is_recurrent():
            by_env = self._units.reshape(config.rollout_length, -1).T
            self._units = by_env.reshape(-1, plan.sequence_length(policy))
        self._shuffled = self._units.copy()
        self._parts = near_equal_parts(self._shuffled, config.minibatch_size or rollout.size)
        self._gradients = Gradients(policy, rollout.batch, self._parts, mode)
        self.mode = self._gradients.mode
        self.tags = (*policy.objective.statistics, "grad/global_norm")
        if config.loss.target_kl is not None and "policy/kl" not in self.tags:
            raise UserError("loss.target_kl needs a loss that reports the statistic policy/kl.")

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
        for rows in self._parts:
            outputs = self._gradients.compute(rows, timestep)
            yield outputs["gradient"], outputs["statistics"].tolist()
