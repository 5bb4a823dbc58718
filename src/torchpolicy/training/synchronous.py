"""A2C and PPO: collect a rollout, then take epochs of minibatch steps on it."""

import random
from typing import Any

import numpy as np
import torch

from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.collector import Collector
from torchpolicy.training.signals import StopRequest


class Synchronous(Algorithm):
    def __init__(
        self, policy: TorchPolicy, source: EnvSource, stop: StopRequest, steps: int, updates: int
    ) -> None:
        self._policy, self._stop, self.steps, self.updates = policy, stop, steps, updates
        self._collector = Collector(policy, source)
        self.mode = self._collector.mode
        self._tally = Tally()
        self._tags = (*policy.objective.statistics, "grad/global_norm")
        if policy.config.loss.target_kl is not None and "policy/kl" not in self._tags:
            self.close()
            raise UserError("loss.target_kl needs a loss that reports the statistic policy/kl.")

    def advance(self, pause_at: int) -> None:
        if self._collector.rollout.collect(self._tally, self._stop):
            self._learn()
            self.steps += self._collector.rollout.size

    def _learn(self) -> None:
        config, first_update = self._policy.config, self.updates
        limit = config.loss.target_kl or 0
        for _ in range(config.epochs):
            for gradient, statistics in self._collector.minibatches.gradients(self.steps):
                kl = statistics[self._tags.index("policy/kl")] if limit else 0
                if kl > 1.5 * limit and self.updates > first_update:
                    return
                statistics.append(self._policy.updater.apply(gradient, self.steps))
                self._tally.add(self._tags, statistics)
                self.updates += 1

    def statistics(self) -> dict[str, float]:
        return means([self._tally.take()]) | self._collector.rollout.statistics()

    def state(self) -> dict[str, Any]:
        return {
            "rollout": self._collector.rollout.state(),
            "minibatches": self._collector.minibatches.rng.bit_generator.state,
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(legacy=False),
            "python": random.getstate(),
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        env = self._collector.env
        self._collector.minibatches.rng.bit_generator.state = state["minibatches"]
        exact = self._collector.rollout.load_state(state["rollout"])
        torch.set_rng_state(torch.tensor(state["torch"]))
        np.random.set_state(state["numpy"])
        version, internal, gauss = state["python"]
        random.setstate((version, tuple(internal), gauss))
        if exact:
            return None
        seed, rows = self._policy.config.seed, range(env.num_envs)
        env.reset([derive_seed(seed, Stream.ENVS, self.steps, row) for row in rows])
        return f"{env.name} could not be brought back to where it was"

    def close(self) -> None:
        self._collector.env.close()
