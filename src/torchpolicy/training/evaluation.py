"""Deterministic episodes on envs of their own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.policy import TorchPolicy
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.training.actor import Actor
from torchpolicy.training.signals import StopRequest


class Evaluation(NamedTuple):
    returns: list[float]
    lengths: list[int]
    cut: int  # how many episodes had not ended after `max_steps`


def episode_seed(seed: int, episode: int) -> int:
    return derive_seed(seed, Stream.EVALUATION, episode)


class Evaluator:
    """Episode k always starts from the same seed, and is played to its end whatever the others
    do. So short episodes are not favoured, and the result does not depend on the number of envs."""

    def __init__(self, policy: TorchPolicy, env: BatchedEnv, seed: int) -> None:
        self._actor, self._env = Actor(policy, env, policy.acting_mode, noise={}), env
        self._seed, self._steps = seed, 0

    def take_steps(self) -> int:
        """The env steps since the last call, those of a stopped evaluation too."""
        steps, self._steps = self._steps, 0
        return steps

    def run(
        self,
        episodes: int,
        max_steps: int,
        stop: StopRequest,
        each_step: Callable[[], None] | None = None,
        seed: int | None = None,
    ) -> Evaluation | None:
        """None if it was stopped."""
        env, actor, seed = self._env, self._actor, self._seed if seed is None else seed
        returns, lengths, cut = [], [], 0
        for first in range(0, episodes, env.num_envs):
            env.reset([episode_seed(seed, first + row) for row in range(env.num_envs)])
            count = min(env.num_envs, episodes - first)
            env.active = list(range(count))
            totals, steps = np.zeros(count), np.zeros(count, int)
            playing = np.ones(count, bool)
            for _ in range(max_steps):
                if stop.signal:
                    return None
                if each_step is not None:
                    each_step()
                actor.decide()
                self._steps += len(env.active)
                ended = [episode.row for episode in actor.advance() if episode.row in env.active]
                totals += env.rewards[:count] * playing
                steps += playing
                if ended:
                    playing[ended] = False
                    env.active = np.flatnonzero(playing).tolist()
                    if not env.active:
                        break
            cut += len(env.active)
            returns += totals.tolist()
            lengths += steps.tolist()
        return Evaluation(returns, lengths, cut)
