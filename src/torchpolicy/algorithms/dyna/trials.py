"""Whole imagined episodes, from real first states."""

from typing import NamedTuple

import numpy as np

from torchpolicy.algorithms.dyna.behaviour import Behaviour
from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.imagination import ImaginedEnvs, Rules
from torchpolicy.experience.actor import Actor
from torchpolicy.experience.replay import Replay
from torchpolicy.fastpath import Modes
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.seeding import Stream, derive_seed

LONGEST = 1000


class Trial(NamedTuple):
    """By episode."""

    returns: np.ndarray
    doubts: np.ndarray  # the sum over its steps of the novelty above 1
    novel_share: float  # of all the steps


class ImaginedTrials:
    """Each has the same starts and the same noise, so that two policies can be compared."""

    def __init__(
        self,
        policy: TorchPolicy,
        dynamics: Dynamics,
        replay: Replay,
        episodes: int,
        modes: Modes,
        behaviour: Behaviour | None = None,
    ) -> None:
        self._policy, self._replay, self._mode = policy, replay, modes.acting
        self._envs = ImaginedEnvs(dynamics, replay, episodes, modes, behaviour)
        self._actors = {False: Actor(policy, self._envs, self._mode)}

    def run(
        self, time_limit: int, penalty: float, samples: bool = False, anywhere: bool = False
    ) -> Trial:
        """`time_limit` is 0 if none is known. Episodes may start `anywhere` in the replay."""
        envs, horizon, replay = self._envs, min(time_limit or LONGEST, LONGEST), self._replay
        if samples not in self._actors:
            self._actors[samples] = Actor(self._policy, envs, self._mode, samples)
        starts = np.arange(replay.size) if anywhere else replay.where("episode_start")
        envs.imagined.follow(starts, Rules(horizon + 1, penalty))
        envs.reset([seed := derive_seed(self._policy.config.seed, Stream.TRIALS)])
        actor, rng = self._actors[samples], np.random.default_rng(seed + 1)
        totals, playing = np.zeros((4, envs.num_envs)), np.ones(envs.num_envs, bool)
        for _ in range(horizon):
            actor.transition(rng) if samples else actor.step()
            doubt = np.maximum(envs.novelty - 1, 0)
            totals += np.stack([envs.rewards, doubt, doubt > 0, playing]) * playing
            playing &= ~envs.terminated
            if not playing.any():
                break
        return Trial(totals[0], totals[1], totals[2].sum() / totals[3].sum())
