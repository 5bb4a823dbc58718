"""Writes the files that a release must go on opening: `python write.py FOLDER`.

Run it once for each released format, with that release's package, and never edit what it wrote.
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import torchpolicy
from torchpolicy.cli import main

SMALL = "model.hidden=[8]", "env.num_envs=2", "eval.episodes=1", "eval.every=0", "compile=false"
DYNA = "dynamics.every=40 dynamics.updates=5 dynamics.members=2 dynamics.hidden=[8]"
RUNS = {
    "a3c": "loss=a3c total_steps=256",
    "a2c": "loss=a2c total_steps=256 env.id=Pendulum-v1 model=gru model.core_size=4",
    "ppo": "loss=ppo total_steps=256 rollout_length=32 minibatch_size=32 epochs=2",
    "bc": "loss=bc data.source=cartpole/released-v0 epochs=3",
    "dyna": f"loss=dyna total_steps=80 {DYNA} imagination.iterations=1 imagination.num_envs=4",
}


class Prices(gym.Env):
    """An unbounded float image."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8, 8, 2))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        obs = self.np_random.normal(0, 20, (8, 8, 2)).astype(np.float32)
        return obs, float(action), self.np_random.random() < 0.2, False, {}


def stop_at_step(count):
    """Signals in the middle of a rollout."""
    kind = gym.envs.classic_control.CartPoleEnv
    step, left = kind.step, iter(range(count, 0, -1))

    def counting(self, action):
        if next(left, 0) == 1:
            signal.raise_signal(signal.SIGINT)
        return step(self, action)

    kind.step = counting


def keep(run, folder):
    """The checkpoints, and what the policy made of some observations."""
    shutil.copytree(run / "checkpoints", folder / "checkpoints")
    policy = torchpolicy.load(run)
    shape = 6, *policy.observation_space.shape
    obs = np.random.default_rng(0).normal(0, 20 if len(shape) > 2 else 0.1, shape).astype("f")
    actions, _, extra = policy.compute_actions(obs)
    expected = {"obs": obs, "actions": actions, "logits": extra["logits"], "value": extra["value"]}
    if policy.config.loss.algorithm == "dyna":
        expected["next_obs"] = torchpolicy.load_dynamics(run).predict(obs, actions).next_obs
    np.savez(folder / "expected.npz", **expected)


def write(folder, scratch):
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
    for name, overrides in RUNS.items():
        run = scratch / name
        if name == "ppo":
            stop_at_step(150)
        try:
            torchpolicy.train([*SMALL, *overrides.split(), f"hydra.run.dir={run}"])
        except KeyboardInterrupt:
            assert name == "ppo"
        keep(run, folder / name)
        if name == "a3c":
            main(["record", str(run), "--dataset=cartpole/released-v0", "--episodes=3"])
    run = torchpolicy.train(
        [*SMALL, "loss=a2c", "optimizer=sgd", "total_steps=64", f"hydra.run.dir={scratch}/image"],
        env=Prices,
    )
    (run / "checkpoints/best.safetensors").unlink()
    keep(run, folder / "image")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
