"""Hindsight relabelling (Andrychowicz et al. 2017): a step counts toward a goal that its episode
went on to reach."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.experience.ring import Places, Ring
from torchpolicy.runs.stateful import Attributes
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays

ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"


class Hindsight(Attributes):
    def __init__(
        self, method: Callable[[str], Any], goals: np.ndarray, reward_clip: float | None
    ) -> None:
        """`method` gives the env's method of that name, and `goals` are some that it has shown."""
        super().__init__(self, "_ends_at_goal", "_takes_batches")
        self._compute_reward, self._limit = method("compute_reward"), reward_clip or np.inf
        self._takes_batches, self._ends_at_goal = True, False  # until a real step shows otherwise
        with suppress(Exception):  # it is optional, and may want a real info
            self._ends_at_goal = bool(method("compute_terminated")(goals[0], goals[0], {}))

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        infos = np.full(len(achieved), {})
        if self._takes_batches:
            with suppress(Exception):
                rewards = np.asarray(self._compute_reward(achieved, desired, infos), np.float32)
                if rewards.size == len(achieved):
                    return rewards.reshape(-1)
            self._takes_batches = False
        try:
            each = [*map(self._compute_reward, achieved, desired, infos)]
            return np.array(each, np.float32).reshape(len(achieved))
        except Exception as error:
            raise UserError(
                f"compute_reward fails on two goals and an empty info: {error!r}"
            ) from error

    def _outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and whether each is that for being right at the goal."""
        both = self._rewards(np.concatenate([achieved, desired]), np.concatenate([desired] * 2))
        rewards, at_goal = both.reshape(2, -1)
        return rewards.clip(-self._limit, self._limit), rewards == at_goal

    def check(self, steps: Mapping[str, np.ndarray]) -> float:
        """Real steps, [T, envs, ...], must agree with `compute_reward`. Returns the most that one
        of them would have gained by being at its goal."""
        names = NEXT + ACHIEVED, DESIRED, "rewards", "terminated"
        achieved, desired, real, terminated = (np.concatenate(steps[name]) for name in names)
        rewards, reached = self._outcomes(achieved, desired)
        if not np.allclose(rewards, real, rtol=1e-4, atol=1e-5 * np.abs(real).max()):
            row = np.abs(rewards - real).argmax()
            raise UserError(
                f"a step's reward was {real[row]:g}, but compute_reward gives {rewards[row]:g} "
                "for its goals"
            )
        if reached.any():
            self._ends_at_goal = bool(terminated[reached].all())
        at_goal = self._rewards(desired[:2], desired[:2]).clip(-self._limit, self._limit)
        return float(np.abs(at_goal[0] - rewards).max())

    def relabel(self, ring: Ring, places: Places, rng: np.random.Generator) -> Arrays:
        """Single steps: the actions after one were not aimed at its new goal."""
        batch = ring.gather(places, 1, 1.0)
        goals = ring.read(ACHIEVED, ring.later_in_episode(rng, places))
        achieved, terminated = batch[NEXT + ACHIEVED], batch["terminated"]
        if terminated.any():  # an ending for another reason, such as a fall, holds for any goal
            rows = terminated.nonzero()[0]
            terminated[rows] = ~self._outcomes(achieved[rows], batch[DESIRED][rows])[1]
        goals = goals.astype(batch[DESIRED].dtype)
        batch["rewards"], reached = self._outcomes(achieved, goals)
        terminated |= reached & self._ends_at_goal
        return batch | {DESIRED: goals, NEXT + DESIRED: goals}
