"""A run's real steps, from its env and from any dataset, in the replay that a model learns from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.data.transitions import transitions
from torchpolicy.errors import UserError
from torchpolicy.experience.replay import Replay
from torchpolicy.runs.stateful import Attributes
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Arrays


class RealSteps(Attributes):
    def __init__(self, algorithm: Algorithm, at_once: int) -> None:
        """The run takes its steps `at_once` at a time; if that is 0, it takes none."""
        super().__init__(self, "_previous", "lengths")
        config, setup, loss = algorithm.config, algorithm.setup, algorithm.settings.loss
        stored = steps_in(setup.saved or setup.start or {})
        if setup.dataset is not None and not setup.saved:
            stored = transitions(setup.dataset, setup.policy.spaces, loss.predict_reward)
        capacity = max(config.total_steps - setup.steps, 0) + at_once if at_once else 0
        capacity += len(stored["rewards"]) if stored else 0
        seed = algorithm.seed(Stream.VALIDATION)
        self.replay = Replay(setup.policy.spaces, capacity, loss.train_set_ratio, seed)
        if stored and stored.keys() | {"held_out"} != self.replay.columns.keys():
            raise UserError(
                "the logs of init_from and this env differ in whether they have action masks.\n"
                "Give logs with masks as data.source, or set env.action_masks=false."
            )
        if stored:
            self.replay.add(stored)
        self._previous = np.full(config.env.num_envs, -1)  # each env's last row in the replay
        self.lengths = np.zeros(config.env.num_envs, int)  # of its episode

    def add(self, steps: Mapping[str, np.ndarray]) -> None:
        """Takes columns of [T, envs, ...]."""
        for t in range(len(steps["rewards"])):
            rows = {name: x[t] for name, x in steps.items() if name in self.replay.columns}
            previous = np.where(rows["episode_start"], -1, self._previous)
            known = np.ones(len(previous), bool)
            self._previous = self.replay.add(rows | {"previous": previous, "known": known})
            self.lengths = np.where(rows["episode_start"], 0, self.lengths) + 1


def steps_in(state: dict[str, Any]) -> Arrays | None:
    """The columns that an algorithm has saved. SAC's `replay` is another thing."""
    columns: Arrays | None = state.get("steps", state.get("replay", {})).get("columns")
    return columns


def steps_spent(result: dict[str, Any]) -> str:
    spent = (result[f"{kind}env_steps"] for kind in ("", "eval_", "resume_"))
    return "Real steps: {:,} to learn, {:,} to evaluate, {:,} to resume".format(*spent)
