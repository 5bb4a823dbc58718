"""A dynamics model as a batched env, whose episodes branch off from real states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchpolicy.data.replay import Replay
from torchpolicy.dynamics import Dynamics
from torchpolicy.envs.base import BatchedEnv, Endings
from torchpolicy.fastpath import Mode, Program
from torchpolicy.spaces.leaves import as_tensors
from torchpolicy.spaces.states import NEXT


class Rules(NamedTuple):
    starts: np.ndarray  # the rows of the replay that episodes may start from
    horizon: int
    penalty: float | None = None  # with one, passing the model's walls terminates an episode
    max_novelty: float | None = None  # past this an episode is cut, and the critic takes over
    curiosity: float = 0.0  # the reward for each e-fold of novelty
    reward_clip: float | None = None


class ImaginedEnvs(BatchedEnv):
    """Set `rules`, then `reset`."""

    def __init__(self, dynamics: Dynamics, replay: Replay, count: int, mode: Mode) -> None:
        super().__init__("the dynamics model", dynamics.spaces, count, use_masks=False)
        self._model, self._replay, self._check = dynamics.model, replay, dynamics.check
        self.rules = Rules(np.zeros(1, int), 1)
        self._rng, self._ages = np.random.default_rng(0), np.zeros(count, int)
        self._state = {name: self.frame[name] for name in replay.states}
        self._actions, self._noise = self.actions.zeros(count), self._model.noise(self._rng, count)
        inputs = as_tensors(self._state | self._actions | self._noise)
        self._program = Program(dynamics.step, self._model, inputs, mode)
        self._outputs = {name: x.numpy() for name, x in self._program.outputs.items()}

    def _reset(self, seeds: Sequence[int]) -> None:
        self._rng = np.random.default_rng(seeds[0])
        self._restart(np.arange(self.num_envs))

    def _restart(self, rows: np.ndarray) -> None:
        starts = self._rng.choice(self.rules.starts, len(rows))
        for name, array in self._state.items():
            array[rows] = self._replay.columns[name][starts]
        self._ages[rows] = 0

    def _step(self, actions: list[np.ndarray]) -> Endings:
        for target, array in zip(self._actions.values(), actions, strict=True):
            target[...] = array
        for name, noise in self._model.noise(self._rng, self.num_envs).items():
            self._noise[name][...] = noise
        self._program.run()
        outputs, rules = self._outputs, self.rules
        self._check(outputs)
        for name, array in self._state.items():
            array[...] = outputs[NEXT + name]
        self._ages += 1
        self.rewards[:] = outputs["reward"]
        if rules.reward_clip is not None:  # here, so that the penalty is not clipped
            self.rewards.clip(-rules.reward_clip, rules.reward_clip, out=self.rewards)
        if rules.curiosity:
            self.rewards += rules.curiosity * np.log(outputs["novelty"].clip(min=1))
        self.terminated[:] = self._rng.random(self.num_envs) < outputs["termination"]
        if rules.penalty is not None:
            lost = outputs["escaped"] & ~self.terminated
            self.rewards += rules.penalty * lost
            self.terminated |= lost
        self.truncated[:] = self._ages >= rules.horizon
        if rules.max_novelty is not None:
            self.truncated |= outputs["novelty"] > rules.max_novelty
        ended = np.flatnonzero(self.terminated | self.truncated)
        if len(ended):
            for name, final in self.final.items():
                final[...] = self.frame[name]
            self._restart(ended)
        return {row: {} for row in ended.tolist()}

    def close(self) -> None:
        pass
