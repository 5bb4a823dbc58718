"""Going on from a cloned policy by reinforcement learning, without wrecking it first.

A clone's critic is untrained, so the first advantages are noise; and its Gaussian is so narrow that
an ordinary step moves the policy many deviations. So the critic learns alone at first, the Gaussian
is widened, and the learning rate then rises from zero (see `Config.learning_rate`). The observation
statistics stay those of the demonstrations, since moving them would move the policy.
"""

import math
from collections.abc import Callable

import numpy as np

from torchpolicy.algorithms.gate import Gate
from torchpolicy.experience.evaluation import Evaluator
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.distributions import Gaussian

TRIALS = 20  # in a run


def widen(policy: TorchPolicy, min_std: float) -> None:
    for part in policy.network.distribution.parts:
        if isinstance(part, Gaussian):
            part.log_std.detach().clamp_(min=math.log(min_std))


class Trials:
    """Deterministic episodes, other than evaluation's. The clone's set the gate's bar."""

    def __init__(self, policy: TorchPolicy, gate: Gate) -> None:
        self._policy, self._gate = policy, gate
        self._period = math.ceil(policy.config.total_steps / TRIALS)

    @property
    def next(self) -> int:
        """The step at which one is due."""
        if self._gate.bar is None:
            return 0
        return (self._gate.tried_at // self._period + 1) * self._period

    def run(
        self,
        evaluator: Evaluator,
        steps: int,
        stop: StopRequest,
        log: Callable[[int, dict[str, float]], None],
    ) -> None:
        config, gate = self._policy.config, self._gate
        assert config.fine_tune is not None
        episodes, seed = config.fine_tune.trial_episodes, derive_seed(config.seed, Stream.TRIALS)

        def play(steps: int) -> None:
            if trial := evaluator.run(episodes, stop, seed=seed):
                log(steps, {"fine_tune/trial_return": (score := float(np.mean(trial.returns)))})
                gate.consider(score, steps)

        if gate.bar is None:
            with self._policy.using(gate.weights):
                play(0)
        if steps != gate.tried_at:
            play(steps)
