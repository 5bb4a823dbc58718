"""What is measured. Both sides get the same envs, network sizes and number of updates."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np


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

    def overrides(self) -> list[str]:
        overrides = [
            f"loss={self.loss}",
            f"env.id={self.env}",
            "env.backend=sync",
            f"env.num_envs={self.num_envs}",
            f"rollout_length={self.rollout_length}",
        ]
        if self.loss == "ppo":
            overrides += [f"minibatch_size={self.minibatch_size}", f"epochs={self.epochs}"]
        if self.model == "cnn":  # as in SB3, the heads sit directly on the encoder
            overrides += ["model=cnn", "model.hidden=[]"]
        return overrides + ["model=lstm"] * (self.model == "lstm")


WORKLOADS = {
    "S1": Workload("a2c", "CartPole-v1", 8, 5, 200_000),
    "S2": Workload("ppo", "CartPole-v1", 8, 128, 204_800, 256, 4),
    "S3": Workload("ppo", "HalfCheetah-v5", 1, 2048, 40_960, 64, 10),
    "lstm": Workload("ppo", "CartPole-v1", 8, 128, 61_440, 256, 4, "lstm"),
    "dict": Workload("ppo", "workloads:DictCartPole-v0", 8, 128, 163_840, 256, 4, "dict"),
    "cnn": Workload("ppo", "workloads:Pixels-v0", 8, 128, 8_192, 256, 4, "cnn"),
}

# For each row: how many seeds, and the overrides.
LEARNING = {
    "a3c-cartpole": (10, "loss=a3c env.id=CartPole-v1 total_steps=250000"),
    "a2c-cartpole": (10, "loss=a2c env.id=CartPole-v1 total_steps=250000"),
    "a3c-acrobot": (5, "loss=a3c env.id=Acrobot-v1 total_steps=250000"),
    "a2c-acrobot": (5, "loss=a2c env.id=Acrobot-v1 total_steps=250000"),
    "ppo-cartpole": (5, "loss=ppo env.id=CartPole-v1 total_steps=50000"),
    "ppo-acrobot": (5, "loss=ppo env.id=Acrobot-v1 total_steps=100000"),
    "ppo-pendulum": (5, "experiment=ppo_pendulum"),
    "dyna-pendulum": (5, "loss=dyna env.id=Pendulum-v1 total_steps=2000"),
    "dyna-cartpole": (5, "loss=dyna env.id=CartPole-v1 total_steps=2000"),
    "dyna-acrobot": (5, "loss=dyna env.id=Acrobot-v1 total_steps=2000"),
    "dyna-inverted": (5, "loss=dyna env.id=InvertedPendulum-v5 total_steps=2000"),
    "taxi": (3, "loss=ppo env.id=Taxi-v4 total_steps=300000"),
    "memory": (3, "experiment=ppo_memory"),
    "no-memory": (3, "experiment=ppo_memory model=mlp"),
    "pixels": (3, "experiment=ppo_pixels"),
}


def microseconds_per_call(call: Callable[[], object]) -> float:
    timeit.timeit(call, number=500)
    return timeit.timeit(call, number=10_000) / 10_000 * 1e6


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


gym.register("DictCartPole-v0", dict_cartpole)
gym.register("Pixels-v0", Pixels, max_episode_steps=500)
