"""Finite worlds whose best policies are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Lock(gym.Env):
    """Eight right turns in a row open it, and a wrong one starts again: random actions need some
    10,000 steps."""

    CODE = 2, 0, 1, 1, 2, 0, 0, 1
    action_space = spaces.Discrete(3)

    def __init__(self, seen_as="number"):
        self.observation_space, self.show = {
            "number": (spaces.Discrete(9, start=-2), lambda n: n - 2),
            "pair": (spaces.MultiDiscrete([3, 3]), lambda n: np.array(divmod(n, 3))),
            "floats": (spaces.Box(0, 9, (1,)), lambda n: np.array([n], np.float32)),
        }[seen_as]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 0
        return self.show(0), {}

    def step(self, action):
        self.turns = self.turns + 1 if action == self.CODE[self.turns] else 0
        return self.show(self.turns), float(self.turns == 8), self.turns == 8, False, {}


gym.register("Lock-v0", Lock, max_episode_steps=30)
