"""A2C and PPO: collect a rollout, then take epochs of minibatch steps on it."""

from typing import Any

import numpy as np

from torchpolicy.envs.source import EnvSource
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.seeding import derive_seed
from torchpolicy.training.a3c_worker import model_buffers
from torchpolicy.training.algorithm import (
    Algorithm,
    global_random_state,
    restore_global_random_state,
)
from torchpolicy.training.collector import Collector
from torchpolicy.training.signals import StopRequest


class Synchronous(Algorithm):
    def __init__(
        self,
        policy: TorchPolicy,
        source: EnvSource,
        ranks: Ranks,
        stop: StopRequest,
        steps: int,
        updates: int,
    ) -> None:
        self._policy, self._stop, self.steps, self.updates = policy, stop, steps, updates
        self._ranks, self._stream = ranks, [ranks.rank] * (not ranks.leads)
        if ranks.size > 1:
            self._stop = StopRequest()  # one rank cannot leave a rollout alone
        self._collector = Collector(policy, source, *self._stream, ranks=ranks)
        self._tally = Tally()

    @property
    def mode(self) -> Mode:
        return self._collector.minibatches.mode

    def advance(self, pause_at: int) -> None:
        if self._collector.rollout.collect(self._tally, self._stop, self.steps):
            self.updates += self._collector.minibatches.learn(self.steps, self._tally)
            self.steps += self._collector.rollout.size * self._ranks.size
            if self._ranks.size > 1 and (buffers := model_buffers(self._policy)):
                for buffer, leaders in zip(
                    buffers, self._ranks.leaders([x.cpu() for x in buffers]), strict=True
                ):
                    buffer.copy_(leaders)

    def statistics(self) -> dict[str, float]:
        return means(self._ranks.gather(self._tally.take())) | self._collector.rollout.statistics()

    def state(self) -> dict[str, Any]:
        own = {
            "rollout": self._collector.rollout.state(),
            "minibatches": self._collector.minibatches.rng.bit_generator.state,
            **global_random_state(),
        }
        return own if self._ranks.size == 1 else {"ranks": self._ranks.gather(own)}

    def load_state(self, state: dict[str, Any]) -> str | None:
        collector, states = self._collector, state.get("ranks", [state])
        seed = self._policy.config.seed
        seed = derive_seed(seed, *self._stream) if self._stream else seed
        if len(states) != self._ranks.size:
            collector.rollout.rng = np.random.default_rng([seed, self.steps])
            self._start_new_episodes(collector.env, seed)
            return "the episodes of this number of ranks were not saved"
        state = states[self._ranks.rank]
        collector.minibatches.rng.bit_generator.state = state["minibatches"]
        exact = collector.rollout.load_state(state["rollout"])
        self.replayed_steps = sum(self._ranks.gather(collector.env.replayed_steps))
        restore_global_random_state(state)
        reason = None if exact else self._start_new_episodes(collector.env, seed)
        return next(filter(None, self._ranks.gather(reason)), None)

    def close(self) -> None:
        self._collector.env.close()
