"""Tiny tensor envs whose right answers are known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from toys import Counter

from torchpolicy import TensorEnv


class TensorCounter(TensorEnv):
    """`toys.Counter`. `fault` goes wrong in env 1, on the second step of an episode."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, length=3, terminates=True, truncates=False, fault=None):
        super().__init__()
        self.length, self.terminates, self.fault = length, terminates, fault
        self.max_episode_steps = length if truncates else None

    def reset(self, rng, count):
        return np.zeros((count, 1))

    def step(self, state, action, noise):
        state += 1  # in place, as users will
        t = state[:, 0]
        nan = torch.where((t == 2) & (torch.arange(len(t)) == 1), torch.nan, 0)
        reward = {"reward": 1 + nan, "shape": t.sum()}.get(self.fault, torch.ones_like(t))
        if self.fault == "branch" and t.sum() > 1e9:
            reward = -reward
        state = state + nan[:, None] if self.fault == "observation" else state
        return state, reward, (t >= self.length) & self.terminates


class Twinned(Counter):
    tensor_twin = TensorCounter

    def __init__(self, length=3):
        super().__init__(length)


class NotTwinned(Twinned):
    """A subclass may have other dynamics."""


class Cards(TensorEnv):
    """Nested spaces, noise and masks. Pays 1 for naming the card shown, and NaN if it is masked."""

    observation_space = spaces.Dict(card=spaces.Discrete(3, start=1), x=spaces.Box(0, 1, (2,)))
    action_space = spaces.Dict(name=spaces.Discrete(4), push=spaces.Box(3, 5, (1,)))
    max_episode_steps = 5

    def reset(self, rng, count):
        return {"card": rng.integers(1, 4, count), "x": rng.random((count, 2))}

    def noise(self, rng, count):
        return self.reset(rng, count)

    def action_masks(self, state):
        return torch.arange(4) != state["card"][:, None] - 1

    def step(self, state, action, noise):
        legal = (action["name"] != state["card"] - 1) & ((action["push"][:, 0] - 4).abs() <= 1)
        reward = torch.where(legal, action["name"] == state["card"], torch.nan)
        return noise, reward, noise["x"][:, 0] < 0.1


class Ageing(TensorCounter):
    """Its reward grows with every step ever taken: in a buffer, or by torch's own generator."""

    def __init__(self, random=False):
        super().__init__()
        self.random = random
        self.register_buffer("steps", torch.zeros(()))

    def step(self, state, action, noise):
        state, reward, terminated = super().step(state, action, noise)
        self.steps += torch.rand(()) if self.random else 1
        return state, reward * self.steps, terminated


for env in (Ageing, TensorCounter, Twinned, NotTwinned, Cards):
    gym.register(f"{env.__name__}-v0", env)
gym.register("ByFunction-v0", lambda: TensorCounter())
