"""Envs for the off-policy learners."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toys import Const


class Flat(Const):
    """One state, and the same reward for ever."""

    def __init__(self, reward=1.0, continuous=False):
        self.reward = reward
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def step(self, action):
        return self.observe(), self.reward, False, False, {}


class LastMask(Const):
    """The time limit falls in a state whose only legal action pays nothing.

    State 0 is cut on reaching state 1. An episode from state 1 ends there, and action 1, which is
    masked in it, is never tried.
    """

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(2))
        return self.show()

    def show(self):
        return np.array([self.t], np.float32), {"action_mask": np.array([self.t, 1 - self.t])}

    def step(self, action):
        was, self.t = self.t, 1
        obs, info = self.show()
        return obs, 0.0, was == 1, was == 0, info


class Bits(gym.Env):
    """Flip one bit a step until they equal the goal (Andrychowicz et al. 2017)."""

    def __init__(self, bits=8, bonus=0.0):
        self.bits, self.bonus, self.action_space = bits, bonus, spaces.Discrete(bits)
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in names})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.state, self.goal) = (
            0,
            self.np_random.integers(2, size=(2, self.bits), dtype="i1"),
        )
        return self.observe(), {}

    def observe(self):
        return {"observation": self.state, "achieved_goal": self.state, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def step(self, action):
        self.t += 1
        self.state[action] ^= 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self.observe(), reward + self.bonus, reward == 0, self.t == self.bits, {}


gym.register("Flat-v0", Flat, max_episode_steps=5)
gym.register("Bits-v0", Bits)
