"""SB3's defaults, with `VecNormalize` and actions from -1 to 1, on one row of the suite, in the
peers' own environment. Prints JSON last.

Arguments: ppo|a2c ROW SEED EPISODES
"""

import json
import sys
import time
from functools import partial

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable import evaluation as masked
from stable_baselines3.common import evaluation
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    VecNormalize,
    VecTransposeImage,
    sync_envs_normalization,
)
from workloads import SUITE


def make(env_id: str) -> gym.Env:
    env = gym.make(env_id)
    if hasattr(inner := env.unwrapped, "action_mask"):  # Taxi's, under the name that SB3 asks for
        inner.action_masks = lambda: inner.action_mask(inner.s).astype(bool)
    space = env.action_space
    if isinstance(space, gym.spaces.Box) and (space.low != -1).any():  # as SB3's manual advises
        middle, radius = (space.high + space.low) / 2, (space.high - space.low) / 2
        unit = gym.spaces.Box(-1, 1, space.shape)
        return gym.wrappers.TransformAction(env, lambda action: middle + radius * action, unit)
    return env


def envs(env_id: str, count: int, seed: int, training: bool):
    plain = make_vec_env(partial(make, env_id), count, seed=seed)
    is_image = len(plain.observation_space.shape) == 3
    is_vector = isinstance(plain.observation_space, gym.spaces.Box) and not is_image
    normalized = VecNormalize(plain, training, norm_obs=is_vector, norm_reward=training)
    return VecTransposeImage(normalized) if is_image else normalized


class Curve(BaseCallback):
    """Evaluates after each tenth of the run, and notes the time of day less that of evaluating."""

    def __init__(self, env_id: str, steps: int, seed: int) -> None:
        super().__init__()
        self._env, self._every = envs(env_id, 10, 10_000 + seed, training=False), steps / 10
        self.points, self._spent = [], 0.0

    def evaluate(self, episodes: int) -> float:
        module = masked if isinstance(self.model, MaskablePPO) else evaluation
        sync_envs_normalization(self.training_env, self._env)
        return float(module.evaluate_policy(self.model, self._env, episodes)[0])

    def note(self, episodes: int) -> None:
        began = time.time()
        self.points.append((began - self._spent, self.evaluate(episodes)))
        self._spent += time.time() - began

    def _on_rollout_start(self) -> None:
        if self.num_timesteps >= self._every * (len(self.points) + 1):
            self.note(10)

    def _on_step(self) -> bool:
        return True


def train(loss: str, row: str, seed: int, episodes: int) -> dict:
    torch.set_num_threads(1)
    env_id, steps = SUITE[row]
    env = envs(env_id, 8, seed, training=True)
    kind, options = sb3.A2C, {}
    if loss == "ppo":  # its default of 2,048 steps a rollout, which eight envs collect sooner
        kind = MaskablePPO if env.has_attr("action_masks") else sb3.PPO
        options = {"n_steps": 256}
    policy = "CnnPolicy" if isinstance(env, VecTransposeImage) else "MlpPolicy"
    curve = Curve(env_id, steps, seed)
    kind(policy, env, seed=seed, device="cpu", **options).learn(steps, curve)
    curve.note(episodes)
    return {"curve": curve.points, "return": curve.points[-1][1]}


if __name__ == "__main__":
    print(json.dumps(train(*sys.argv[1:3], *map(int, sys.argv[3:]))))
