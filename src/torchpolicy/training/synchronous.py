"""A2C and PPO: collect a rollout, then take epochs of minibatch steps on it."""

from typing import Any

from torchpolicy.envs.source import EnvSource
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.training.algorithm import Algorithm, global_random_state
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

    def advance(self, pause_at: int) -> None:
        if self._collector.rollout.collect(self._tally, self._stop):
            self.updates += self._collector.minibatches.learn(self.steps, self._tally)
            self.steps += self._collector.rollout.size

    def statistics(self) -> dict[str, float]:
        return means([self._tally.take()]) | self._collector.rollout.statistics()

    def state(self) -> dict[str, Any]:
        return {
            "rollout": self._collector.rollout.state(),
            "minibatches": self._collector.minibatches.rng.bit_generator.state,
            **global_random_state(),
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        env = self._collector.env
        self._collector.minibatches.rng.bit_generator.state = state["minibatches"]
        exact = self._collector.rollout.load_state(state["rollout"])
        self.replayed_steps = env.replayed_steps
        return self._restore_randomness(state, None if exact else env, self._policy.config.seed)

    def close(self) -> None:
        self._collector.env.close()
