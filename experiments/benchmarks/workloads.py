"""What is measured. Both sides get the same envs, network sizes and number of updates."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation


@dataclass(frozen=True)
class Workload:
    loss: str
    env: str
    num_envs: int
    rollout_length: int
    steps: int  # of one timed run of ours; a peer, being slower, gets a quarter
    minibatch_size: int | None = None
    epochs: int = 1
    model: str = "mlp"
    width: int = 64

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_length

    def overrides(self, backend: str = "sync") -> list[str]:
        overrides = [
            f"loss={self.loss}",
            f"env.id={self.env}",
            f"env.backend={backend}",
            f"env.num_envs={self.num_envs}",
            f"rollout_length={self.rollout_length}",
        ]
        if self.loss == "ppo":
            overrides += [f"minibatch_size={self.minibatch_size}", f"epochs={self.epochs}"]
            overrides += ["loss.max_kl=null", "optimizer.lr=3e-4"]  # so that no epoch is left out
        if self.model == "cnn":  # as in SB3, the heads sit directly on the encoder
            return [*overrides, "model=cnn", "model.hidden=[]"]
        overrides += ["model.activation=tanh"] + ["model=lstm"] * (self.model == "lstm")
        return [*overrides, f"model.hidden=[{self.width},{self.width}]"]


WORKLOADS = {
    "S1": Workload("a2c", "CartPole-v1", 8, 5, 200_000),
    "S2": Workload("ppo", "CartPole-v1", 8, 128, 204_800, 256, 4),
    "S3": Workload("ppo", "HalfCheetah-v5", 1, 2048, 40_960, 64, 10),
    "lstm": Workload("ppo", "CartPole-v1", 8, 128, 61_440, 256, 4, "lstm"),
    "dict": Workload("ppo", "workloads:DictCartPole-v0", 8, 128, 163_840, 256, 4, "dict"),
    "cnn": Workload("ppo", "workloads:Pixels-v0", 8, 128, 8_192, 256, 4, "cnn"),
    "one-env": Workload("a2c", "Pendulum-v1", 1, 8, 40_000),
    "one-hot": Workload("ppo", "FrozenLake8x8-v1", 16, 256, 81_920, 64, 4),
    "wide": Workload("ppo", "Ant-v5", 8, 256, 24_576, 512, 5, width=256),
    # Nothing is tuned on these.
    "odd-acrobot": Workload("ppo", "Acrobot-v1", 12, 96, 92_160, 192, 6, width=96),
    "odd-swimmer": Workload("ppo", "Swimmer-v5", 4, 480, 38_400, 120, 8, width=80),
}

TENSOR_WORKLOADS = {
    "S4": Workload("ppo", "CartPole-v1", 256, 32, 3_276_800, 2048, 2),
    "S4-small": Workload("ppo", "CartPole-v1", 16, 128, 1_024_000, 512, 4),
    "S4-large": Workload("ppo", "CartPole-v1", 4096, 32, 2_621_440, 32_768, 2),
}
GPU_WORKLOADS = {
    "S6": Workload("ppo", "CartPole-v1", 4096, 32, 52_428_800, 32_768, 2),
    "S6-large": Workload("ppo", "CartPole-v1", 65_536, 32, 209_715_200, 524_288, 2),
}


# For each row of the suite: its env and its steps. The defaults are tuned on the first half alone.
TUNED_ON = {
    "cartpole": ("CartPole-v1", 50_000),
    "pendulum": ("Pendulum-v1", 100_000),
    "taxi": ("Taxi-v4", 100_000),
    "rooms": ("worlds:Rooms-v0", 50_000),
    "seek": ("workloads:Seek-v0", 15_000),
    "inventory": ("businesses:Inventory-v0", 150_000),
    "lander": ("LunarLander-v3", 150_000),
    "hopper": ("Hopper-v5", 150_000),
    "halfcheetah": ("HalfCheetah-v5", 150_000),
}
HELD_OUT = {
    "acrobot": ("Acrobot-v1", 50_000),
    "lake": ("FrozenLake8x8-v1", 100_000),
    "catch": ("workloads:Catch-v0", 10_000),
    "loading": ("businesses:Loading-v0", 100_000),
    "pricing": ("businesses:Pricing-v0", 100_000),
    "battery": ("businesses:Battery-v0", 100_000),
    "bipedal": ("BipedalWalker-v3", 150_000),
    "walker": ("Walker2d-v5", 150_000),
}
SUITE = TUNED_ON | HELD_OUT


def microseconds_per_call(call: Callable[[], object]) -> float:
    timer = timeit.Timer(call)
    timer.timeit(110)  # warms it up, past the call at which a policy traces itself
    calls, seconds = timer.autorange()
    return seconds / calls * 1e6


def random_return(env_id: str, episodes: int = 20) -> float:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return float(np.mean(env.return_queue))


def dict_cartpole() -> gym.Env:
    def split(obs: np.ndarray) -> dict:
        return {"cart": obs[:2], "pole": obs[2:], "side": np.int64(obs[0] > 0)}

    pair = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=pair, pole=pair, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), split, space)


class Pixels(gym.Env):
    """Atari-sized frames that cost nothing to make, so that only the learner is timed."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._frames = self.np_random.integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
        return self._frames[0], {}

    def step(self, action):
        index = self.np_random.integers(8)
        return self._frames[index], float(action == index), False, False, {}


class Frames(Pixels):
    """One such frame at a time."""

    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0][0], {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs[0], *rest


class Catch(gym.Env):
    """Moves a paddle under a falling ball, on a screen of 36x36 pixels. A catch pays 1."""

    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def _screen(self):
        cells = np.zeros((12, 12, 1), np.uint8)
        cells[11, self._paddle], cells[self._row, self._column] = 128, 255
        return cells.repeat(3, 0).repeat(3, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row, (self._column, self._paddle) = 0, self.np_random.integers(12, size=2)
        return self._screen(), {}

    def step(self, action):
        self._row, self._paddle = self._row + 1, min(max(self._paddle + action - 1, 0), 11)
        ends = self._row == 11
        return self._screen(), float(ends and self._paddle == self._column), ends, False, {}


class Seek(gym.Env):
    """Walks a red square to a green one, on a grey screen of 40x40 pixels. Arriving pays 1."""

    observation_space = gym.spaces.Box(0, 255, (40, 40, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def _screen(self):
        cells = np.full((5, 5, 3), 60, np.uint8)
        cells[*self._goal, 1] = cells[*self._place, 0] = 255
        return cells.repeat(8, 0).repeat(8, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(25, 2, replace=False)
        self._place, self._goal = np.transpose(np.divmod(cells, 5))
        return self._screen(), {}

    def step(self, action):
        self._place = (self._place + ((0, 1), (1, 0), (0, -1), (-1, 0))[action]).clip(0, 4)
        arrives = bool((self._place == self._goal).all())
        return self._screen(), float(arrives), arrives, False, {}


class Bits(gym.Env):
    """Flip one of 20 bits a step until they equal the goal (Andrychowicz et al. 2017). That pays 1,
    so the mean return is the rate of success."""

    action_space = gym.spaces.Discrete(20)
    observation_space = gym.spaces.Dict(
        achieved_goal=gym.spaces.MultiBinary(20), desired_goal=gym.spaces.MultiBinary(20)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, 20), dtype=np.int8)
        return {"achieved_goal": self._bits, "desired_goal": self._goal}, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1).astype(float)

    def step(self, action):
        self._bits[action] ^= 1
        reward = self.compute_reward(self._bits, self._goal, {})
        return (
            {"achieved_goal": self._bits, "desired_goal": self._goal},
            reward,
            reward > 0,
            False,
            {},
        )


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


def maze() -> gym.Env:
    """It pays 1 and ends at the goal."""
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)


gym.register("Catch-v0", Catch)
gym.register("Seek-v0", Seek, max_episode_steps=12)
gym.register("Bits-v0", Bits, max_episode_steps=20)
gym.register("Breakout-v0", breakout, max_episode_steps=10_000)
gym.register("Maze-v0", maze)
gym.register("Frames-v0", lambda: FrameStackObservation(Frames(), 4), max_episode_steps=1000)
gym.register("DictCartPole-v0", dict_cartpole)
gym.register("Pixels-v0", Pixels, max_episode_steps=500)
