"""Deterministic episodes, which leave training's random streams alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.experience.controller import Function, actor_for
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.seeding import Stream, derive_seed, own_global_streams, seed_globals

LEAST_CUT, MOST_CUT = 10_000, 30_000  # the steps at which `eval.max_steps=null` cuts an episode


class Evaluation(NamedTuple):
    returns: list[float]
    lengths: list[int]
    cut: int  # how many episodes had not ended after `max_steps`

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    def __repr__(self) -> str:
        cut = f", {self.cut} cut" if self.cut else ""
        return f"Evaluation({self.mean:.6g} +- {self.std:.3g}, {len(self.returns)} episodes{cut})"


def episode_seed(seed: int, episode: int) -> int:
    return derive_seed(seed, Stream.EVALUATION, episode)


class Evaluator:
    """Episode k always starts from the same seed, and is played to its end whatever the others
    do. So short episodes are not favoured, and the result does not depend on the number of envs."""

    def __init__(self, agent: TorchPolicy | Function, env: BatchedEnv, seed: int) -> None:
        self._actor, self._env, self._seed = actor_for(agent, env), env, seed
        self._device, self._half_run, given = CPU, LEAST_CUT, None
        if isinstance(agent, TorchPolicy):
            self._device, given = agent.device, agent.config.eval.max_steps
            self._half_run = agent.config.total_steps // 2
        by_length = min(max(self._half_run, LEAST_CUT), MOST_CUT)
        # Beyond a time limit, since a wrapper outside it may count other steps.
        by_default = max(env.time_limit, MOST_CUT) if env.time_limit else by_length
        self.max_steps = given or by_default
        self.may_never_end = given is None and env.time_limit is None
        self.steps = 0  # all that it has taken, those of a stopped evaluation too

    def likely_cost(self, episodes: int) -> int:
        """In steps, of an evaluation that has never been seen to its end."""
        return min(episodes * min(self._env.time_limit or LEAST_CUT, self.max_steps), LEAST_CUT)

    def run(
        self,
        episodes: int,
        stop: StopRequest,
        *,
        max_steps: int | None = None,
        each_step: Callable[[], None] | None = None,
        seed: int | None = None,
        budget: float = math.inf,
        all_episodes: bool = False,
    ) -> Evaluation | None:
        """None if it was stopped, or would have taken more than `budget` steps.

        Where the env may never end, the first episode is played alone. If that is cut, only as
        many are played as fit in half of the run's length, unless `all_episodes` are wanted.
        """
        probes = self.may_never_end and max_steps is None
        max_steps, seed = max_steps or self.max_steps, self._seed if seed is None else seed
        result, last_step = Evaluation([], [], 0), self.steps + budget

        def goes_on() -> bool:
            if stop.signal or self.steps + len(self._env.active) > last_step:
                return False
            if each_step is not None:
                each_step()
            return True

        size = self._env.num_envs
        with own_global_streams(seed, self._device):
            while (done := len(result.returns)) < episodes:
                first = done - done % size
                end = 1 if probes and not done else min(size, episodes - first)
                rows = range(done - first, end)
                if (played := self._play(seed, first, rows, max_steps, goes_on)) is None:
                    return None
                result = Evaluation(
                    result.returns + played.returns,
                    result.lengths + played.lengths,
                    result.cut + played.cut,
                )
                if probes and not done and played.cut and not all_episodes:
                    episodes = min(episodes, self._half_run // max_steps)
        return result

    def _play(
        self, seed: int, first: int, rows: range, max_steps: int, goes_on: Callable[[], bool]
    ) -> Evaluation | None:
        """Each of `rows` plays episode `first + row`."""
        env, actor = self._env, self._actor
        seed_globals(episode_seed(seed, first))
        env.reset([episode_seed(seed, first + row) for row in range(env.num_envs)])
        env.active = list(rows)
        totals, steps = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        playing = np.isin(np.arange(env.num_envs), rows)
        for _ in range(max_steps):
            if not goes_on():
                return None
            self.steps += len(env.active)
            ended = [episode.row for episode in actor.step() if episode.row in env.active]
            totals += env.rewards * playing
            steps += playing
            if ended:
                playing[ended] = False
                env.active = np.flatnonzero(playing).tolist()
                if not env.active:
                    break
        return Evaluation(totals[rows].tolist(), steps[rows].tolist(), len(env.active))
