"""Small envs for DYNA: a maze, rooms with one reward, and a process plant."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class DynaMaze(gym.Env):
    """Sutton and Barto's 6x9 maze (2018, figure 8.2), whose shortest path has 14 steps. Each step
    of a delay costs nothing; the goal pays 1."""

    action_space = spaces.Discrete(4)
    START, GOAL = (2, 0), (0, 8)
    WALLS = frozenset({(1, 2), (2, 2), (3, 2), (4, 5), (0, 7), (1, 7), (2, 7)})

    def __init__(self, seen_as="number"):
        self._seen_as = seen_as
        self.observation_space = {
            "number": spaces.Discrete(54),
            "pair": spaces.MultiDiscrete([6, 9]),
            "floats": spaces.Box(0, 8, (2,)),
        }[seen_as]

    def _observe(self):
        if self._seen_as == "number":
            return self._cell[0] * 9 + self._cell[1]
        return np.array(self._cell, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cell = self.START
        return self._observe(), {}

    def step(self, action):
        cell = tuple(np.clip(self._cell + MOVES[action], 0, (5, 8)).tolist())
        self._cell = self._cell if cell in self.WALLS else cell
        is_there = self._cell == self.GOAL
        return self._observe(), float(is_there), is_there, False, {}


class Rooms(gym.Env):
    """The same maze as a continuous state: a step moves by up to a cell, with some noise."""

    observation_space = spaces.Box(0, 9, (2,))

    def __init__(self, continuous=True):
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place = DynaMaze.START + self.np_random.uniform(0.2, 0.8, 2)
        return self._place.astype(np.float32), {}

    def step(self, action):
        move = action if self.action_space.shape else MOVES[action]
        place = np.clip(
            self._place + 0.8 * move + self.np_random.normal(0, 0.05, 2), 0, (5.99, 8.99)
        )
        if (cell := tuple(place.astype(int).tolist())) not in DynaMaze.WALLS:
            self._place = place
        is_there = cell == DynaMaze.GOAL
        return self._place.astype(np.float32), float(is_there), is_there, False, {}


class Plant(gym.Env):
    """A heated tank. A valve and a heater, each from 0 to 100%, hold its level and temperature at
    set points, against a draw that wanders."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Box(0, 100, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # The level in metres, the temperature, the set point of each, and the draw.
        self._state = self.np_random.uniform([0.5, 25, 1, 40, 0.8], [2.5, 70, 2, 60, 1.2])
        return self._state.astype(np.float32), {}

    def step(self, action):
        (level, heat, *wanted, draw), (valve, heater) = self._state, action / 100
        inflow = 0.16 * valve
        heat += (inflow * (15 - heat) + 7 * heater) / (level + 0.5) - 0.01 * (heat - 20)
        level = np.clip(level + inflow - 0.06 * draw * np.sqrt(level), 0.05, 3)
        draw += 0.05 * (1 - draw) + self.np_random.normal(0, 0.03)
        self._state = np.array([level, heat, *wanted, draw])
        cost = 4 * abs(level - wanted[0]) + abs(heat - wanted[1]) / 5 + 0.1 * heater
        return self._state.astype(np.float32), -cost, False, False, {}


def proportional(obs: np.ndarray, gain: float | np.ndarray) -> np.ndarray:
    """A controller for a batch of `Plant`s."""
    return np.clip(35 + gain * (obs[:, 2:4] - obs[:, :2]) * (50, 2.5), 0, 100).astype(np.float32)


gym.register("DynaMaze-v0", DynaMaze, max_episode_steps=500)
gym.register("Rooms-v0", Rooms, max_episode_steps=500)
gym.register("GridRooms-v0", Rooms, max_episode_steps=500, kwargs={"continuous": False})
gym.register("Plant-v0", Plant, max_episode_steps=200)
