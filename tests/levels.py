"""Envs whose reward shows an attribute, and callbacks that move it."""

import os
import signal

import gymnasium as gym
import numpy as np
import torch
from toys import Counter

from torchpolicy import Callback, TensorEnv


class Level(Counter):
    """Each step pays `level`, and an episode's first observation shows it."""

    def __init__(self, level=1.0, length=4):
        super().__init__(length)
        self.level = level

    def observe(self):
        return np.array([self.t or self.level], np.float32)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.level + 0.0 * action, *rest


class TensorLevel(TensorEnv):
    observation_space, action_space = Level.observation_space, Level.action_space

    def __init__(self, as_buffer=False):
        super().__init__()
        if as_buffer:
            self.register_buffer("level", torch.ones(()))
        else:
            self.level = 1.0

    def reset(self, rng, count):
        return np.zeros((count, 1))

    def step(self, state, action, noise):
        return state + 1, torch.ones_like(state[:, 0]) * self.level, state[:, 0] >= 3


class Curriculum(Callback):
    def __init__(self, name="level", value=3.0, after=0):
        self.name, self.value, self.after = name, value, after

    def on_evaluation(self, run, metrics):
        if run.steps >= self.after and self.name not in run.env_attrs:
            run.set_env_attr(self.name, self.value)
            run.log({"curriculum/moved": 1})


class Climb(Callback):
    def on_log(self, run, metrics):
        run.set_env_attr("level", run.steps)


class Interrupt(Callback):
    def __init__(self, at):
        self.at = at

    def on_log(self, run, metrics):
        if run.steps >= self.at:
            os.kill(os.getpid(), signal.SIGTERM)


class Splits(Counter):
    """One step. The training split pays for action 1, and the other for action 0."""

    def __init__(self, split="train", bound=np.inf):
        super().__init__(length=1)
        self.paid = int(split == "train")
        self.observation_space = gym.spaces.Box(-bound, bound, (1,))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action == self.paid), *rest


class StartsOnZero(Callback):
    """So that the policy begins as the held-out split would have it, and then learns not to."""

    def on_start(self, run):
        with torch.no_grad():
            run.policy.model.actor[-1].bias[0] = 0.5


for env in (Level, TensorLevel, Splits):
    gym.register(f"{env.__name__}-v0", env)
