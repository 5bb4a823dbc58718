"""A2C and PPO: collect a rollout, then take epochs of minibatch steps on it."""

from typing import Any

import numpy as np

from torchpolicy.envs.source import EnvSource
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.runs import checkpoints
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.seeding import derive_seed, global_random_state, restore_global_random_state
from torchpolicy.training.a3c_worker import model_buffers
from torchpolicy.training.algorithm import Algorithm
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
        self._in_an_iteration = False  # stays true if one fails

    @property
    def mode(self) -> Mode:
        return self._collector.mode

    def advance(self, pause_at: int) -> None:
        self._in_an_iteration = True
        if self._collector.rollout.collect(self._tally, self._stop, self.steps):
            self.updates += self._collector.minibatches.learn(self.steps, self._tally)
            self.steps += self._collector.rollout.size * self._ranks.size
            if self._ranks.size > 1 and (buffers := model_buffers(self._policy)):
                for buffer, leaders in zip(
                    buffers, self._ranks.leaders([x.cpu() for x in buffers]), strict=True
                ):
                    buffer.copy_(leaders)
        self._in_an_iteration = False

    def statistics(self) -> dict[str, float]:
        return means(self._ranks.gather(self._tally.take())) | self._collector.rollout.statistics()

    def state(self) -> dict[str, Any]:
        own = {
            "rollout": self._collector.rollout.state(is_whole=not self._in_an_iteration),
            "minibatches": self._collector.minibatches.rng.bit_generator.state,
            **global_random_state(self._policy.device),
        }
        if self._ranks.size == 1:
            return own
        # As arrays, or each rank would open a context on every other rank's GPU.
        return {"ranks": self._ranks.gather(checkpoints.snapshot(own))}

    def load_state(self, state: dict[str, Any]) -> str | None:
        collector, states = self._collector, state.get("ranks", [state])
        seed = self._policy.config.seed
        seed = derive_seed(seed, *self._stream) if self._stream else seed
        if len(states) != self._ranks.size:
            collector.rollout.rng = np.random.default_rng([seed, self.steps])
            self._go_on_in(collector.env, seed, restored=False)
            return "the episodes of this number of ranks were not saved, so new ones start"
        state = states[self._ranks.rank]
        collector.minibatches.rng.bit_generator.state = state["minibatches"]
        exact = collector.rollout.load_state(state["rollout"])
        self.replayed_steps = sum(self._ranks.gather(collector.env.replayed_steps))
        restore_global_random_state(state, self._policy.device)
        reason = self._go_on_in(collector.env, seed, exact)
        return next(filter(None, self._ranks.gather(reason)), None)

    def close(self) -> None:
        self._collector.env.close()
