"""Envs as businesses write them: in their own units, with wide bounds and costs in thousands."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Inventory(gym.Env):
    """Orders 0 to 200 of three products a day, which arrive two days later. Stock costs money to
    hold, and a sale that is lost costs more."""

    DEMAND = np.array([8, 20, 50])
    HOLDING, SHORTAGE = np.array([3.0, 1.5, 0.5]), np.array([40.0, 20.0, 8.0])
    observation_space = spaces.Box(0, np.inf, (9,))
    action_space = spaces.Box(0, 200, (3,), np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._units = np.tile(self.DEMAND, (3, 1))  # in stock, due tomorrow, and due the day after
        return self._units.astype(np.float32).ravel(), {}

    def step(self, action):
        left = self._units[0] - self.np_random.poisson(self.DEMAND)
        stock, lost = np.maximum(left, 0), np.maximum(-left, 0)
        cost = stock @ self.HOLDING + lost @ self.SHORTAGE
        self._units = np.array([stock + self._units[1], self._units[2], np.rint(action)])
        return self._units.astype(np.float32).ravel(), -cost, False, False, {}


class Pricing(gym.Env):
    """Sets a fare of $50 to $1,000 on each of the 40 days before a flight with 180 seats. Late
    buyers pay more, and some flights are busier than others."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Box(50, 1000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = np.array([40, 180, self.np_random.uniform(8, 30)])  # days, seats, shoppers
        return self._state.astype(np.float32), {}

    def step(self, action):
        (days, seats, shoppers), fare = self._state, float(action[0])
        willing = np.exp(-((fare / (420 - 6 * days)) ** 2))
        sold = min(self.np_random.poisson(shoppers * willing), seats)
        self._state -= 1, sold, 0
        return self._state.astype(np.float32), fare * sold, not self._state[:2].all(), False, {}


class Battery(gym.Env):
    """Buys or sells up to 5,000 kW each hour, with a store of 20,000 kWh that loses a tenth of
    what goes in. Prices follow the day, with noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-5000, 5000, (1,))

    def _observe(self):
        self._price = 90 - 50 * np.cos((self._hour - 4) * np.pi / 12) + self._surprise  # a MWh
        return np.array([self._hour, self._charge, self._price], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._hour, self._charge, self._surprise = 0, 0.0, 0.0
        return self._observe(), {}

    def step(self, action):
        bought = min(max(float(action[0]), -self._charge), (20_000 - self._charge) / 0.9)
        self._charge += min(bought, 0.9 * bought)
        profit = -(bought * self._price + 4 * abs(bought)) / 1000  # less the wear
        self._hour = (self._hour + 1) % 24
        self._surprise = 0.7 * self._surprise + self.np_random.normal(0, 12)
        return self._observe(), profit, False, False, {}


class Loading(gym.Env):
    """Puts each of 60 offered loads on one of four trucks with room for it, or turns it down.
    There is room for about a third of them."""

    observation_space = spaces.Box(0, np.inf, (7,))
    action_space = spaces.Discrete(5)

    def action_masks(self):
        return np.append(self._room >= self._weight, True)

    def _offer(self):
        self._weight = self.np_random.uniform(500, 7000)
        self._fee = self._weight * self.np_random.uniform(0.05, 0.6)
        return np.array([*self._room, self._weight, self._fee, self._offers], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._room, self._offers = np.array([12_000.0, 12_000, 24_000, 24_000]), 60
        return self._offer(), {}

    def step(self, action):
        is_taken = action < 4 and self._room[action] >= self._weight
        if is_taken:
            self._room[action] -= self._weight
        self._offers -= 1
        fee = self._fee * is_taken
        return self._offer(), fee, self._offers == 0, False, {}


gym.register("Inventory-v0", Inventory, max_episode_steps=100)
gym.register("Pricing-v0", Pricing)
gym.register("Battery-v0", Battery, max_episode_steps=168)
gym.register("Loading-v0", Loading)
