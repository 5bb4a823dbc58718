"""A dynamics model as a tensor env, whose episodes branch off from real states."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchpolicy.algorithms.dyna.behaviour import Behaviour
from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.model import DynamicsModel
from torchpolicy.devices import moved
from torchpolicy.envs.simulator import STATE
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.experience.replay import Replay
from torchpolicy.fastpath import Modes
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Leaves, Tensors, as_tensors
from torchpolicy.spaces.masks import MASK

LANDMARKS = 256
_ANY = -math.inf, math.inf


class Rules(NamedTuple):
    horizon: int
    penalty: float = math.inf  # if finite, leaving the valid range terminates an episode with it
    max_novelty: float = math.inf  # past this an episode is cut, and the critic takes over
    curiosity: float = 0.0  # the reward for a state's distance from the real ones
    reward_clip: float = math.inf
    pessimism: float = 0.0  # the cost of novelty above 1. With any, max_novelty brings the penalty


class Imagined(TensorEnv):
    """Its state is the replay's, and how novel the step to it was."""

    float_type = None
    rules: Tensor
    landmarks: Tensor  # the features of some real states, if it may be curious
    reward_ranges: Tensor  # of the real steps that went on, and of those that terminated
    extremes: Tensor  # of what each of the user's functions has returned

    def __init__(self, dynamics: Dynamics, replay: Replay, behaviour: Behaviour | None) -> None:
        """With a `behaviour`, an action that it would not take is novel too."""
        super().__init__()
        self.behaviour = behaviour
        self.observation_space, self.action_space, _ = dynamics.spaces
        self._obs = Leaves("obs", self.observation_space)
        self._actions = Leaves("action", self.action_space)
        self.model, self._dynamics, self._replay = dynamics.model, dynamics, replay
        self._starts, self.calls_users_code = np.zeros(1, int), bool(dynamics.functions)
        self.calls_users_code |= behaviour is not None and behaviour.calls_users_code
        self._ranged = 0  # the rows of the replay that `reward_ranges` covers
        self._extreme_rewards: list[list[float]] = [[], []]
        device, features = self.model.device, 0
        if getattr(dynamics.config.settings.imagination, "curiosity", 0) and behaviour is None:
            features = self.model.num_features if isinstance(self.model, DynamicsModel) else 0
        self.register_buffer("landmarks", torch.zeros(LANDMARKS, features, device=device))
        self.register_buffer("reward_ranges", torch.tensor([_ANY, _ANY], device=device))
        self.register_buffer("rules", torch.tensor(Rules(1), device=device))
        self.register_buffer("extremes", torch.zeros(len(dynamics.functions), 2, device=device))

    def reset(self, rng: np.random.Generator, count: int) -> Arrays:
        rows = self._starts[rng.integers(len(self._starts), size=count)]
        state = {name: self._replay.columns[name].take(rows, 0) for name in self._replay.states}
        return state | {"novelty": np.zeros(count, np.float32)}

    def noise(self, rng: np.random.Generator, count: int) -> Arrays:
        return self.model.noise(rng, count) | {"ending": rng.random(count, np.float32)}

    def step(self, state: Tensors, action: Any, noise: Tensors) -> tuple[Tensors, Tensor, Tensor]:
        _, penalty, max_novelty, curiosity, limit, pessimism = self.rules.unbind()
        actions = {name: leaf.pick(action) for name, leaf in self._actions.items()}
        outputs = self._dynamics.step(state | actions | noise)
        for index, name in enumerate(self._dynamics.functions):
            values = torch.cat([self.extremes[index], outputs[name]])
            self.extremes[index] = torch.stack([values.min(), values.max()])
        novelty = outputs["novelty"]
        terminated, lost = noise["ending"] < outputs["termination"], outputs["out_of_range"]
        # Or a goal's reward could be had again and again from beside it.
        low, high = self.reward_ranges[terminated.long()].unbind(1)
        reward = outputs["reward"].clamp(low, high).clamp(-limit, limit)
        if self.landmarks.numel():
            reward = reward + curiosity * self._distance(outputs)
        if self.behaviour is not None:
            novelty = novelty.maximum(self.behaviour.novelty(state | actions))
            reward = reward - pessimism * (novelty - 1).clamp(min=0)
            lost = lost | ((novelty > max_novelty) & (pessimism > 0))
        lost = lost & ~terminated & (penalty < math.inf)
        following = {name: outputs[NEXT + name] for name in self._replay.states}
        return (
            following | {"novelty": novelty},
            reward.where(~lost, reward + penalty),
            terminated | lost,
        )

    def _features(self, rows: Tensors, prefix: str = "") -> Tensor:
        assert isinstance(self.model, DynamicsModel)
        return self.model.states.features(rows, prefix).to(self.landmarks.dtype)

    def _distance(self, outputs: Tensors) -> Tensor:
        """From each next state to the nearest landmark, in standard deviations."""
        features, landmarks = self._features(outputs, NEXT), self.landmarks
        nearest = torch.addmm(landmarks.square().sum(1), features, landmarks.T, alpha=-2).amin(1)
        return (nearest + features.square().sum(1)).clamp(min=0).sqrt()

    def observe(self, state: Tensors) -> Any:
        return self._obs.nest(state)

    def action_masks(self, state: Tensors) -> Tensor | None:
        return state.get(MASK)

    def truncated(self, state: Tensors, steps: Tensor) -> Tensor:
        horizon, _, max_novelty, *_ = self.rules.unbind()
        return (steps >= horizon) | (state["novelty"] > max_novelty)

    def follow(self, starts: np.ndarray, rules: Rules) -> None:
        """`starts` are the rows of the replay that episodes may start from."""
        self._starts = starts
        self.rules.copy_(torch.tensor(rules))
        if not self._dynamics.functions:
            real, self._ranged = self._replay.rows(slice(self._ranged, None)), self._replay.size
            seen = real["rewards"][~real["terminated"]], real["rewards"][real["terminated"]]
            self._extreme_rewards = [
                [min(both), max(both)] if (both := [*old, *new.tolist()]) else []
                for old, new in zip(self._extreme_rewards, seen, strict=True)
            ]
            ranges = [each or _ANY for each in self._extreme_rewards]
            self.reward_ranges.copy_(torch.tensor(ranges))
        if rules.curiosity:
            rows = self._replay.rows(np.linspace(0, self._replay.size - 1, LANDMARKS).astype(int))
            self.landmarks.copy_(self._features(moved(as_tensors(rows), self.model.device)))
        self.extremes.zero_()  # programs are tried out before the first fit, on states at infinity

    def check_functions(self) -> None:
        extremes = self.extremes.numpy(force=True)
        self._dynamics.check(dict(zip(self._dynamics.functions, extremes, strict=True)))


class ImaginedEnvs(TensorEnvs):
    clips_rewards = True  # but not its penalties

    def __init__(
        self,
        dynamics: Dynamics,
        replay: Replay,
        count: int,
        modes: Modes,
        behaviour: Behaviour | None = None,
    ) -> None:
        self.imagined = Imagined(dynamics, replay, behaviour)
        super().__init__("the dynamics model", self.imagined, count, dynamics.spaces.masked, modes)
        self._checks_masks, self._floats_suffice = False, True  # it may imagine an empty mask
        self.novelty = self.carried[f"{STATE}.novelty"]  # of the last step, or 0 after an ending

    def check(self) -> None:
        self.imagined.check_functions()
        super().check()

    def check_steps(self, steps: Tensors) -> None:
        self.imagined.check_functions()
        super().check_steps(steps)
