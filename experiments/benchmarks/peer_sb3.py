"""Times one peer on one workload, in the peers' own environment. Prints JSON last.

Usage: python peer_sb3.py sb3|sbx WORKLOAD THREADS STEPS, or python peer_sb3.py predict
"""

import json
import sys
import tempfile
import time

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from workloads import WORKLOADS, Workload, microseconds_per_call


def build(peer: str, work: Workload, log_dir: str):
    env = make_vec_env(lambda: gym.make(work.env), work.num_envs, seed=0)
    options = {"n_steps": work.rollout_length, "tensorboard_log": log_dir, "device": "cpu"}
    if work.loss == "a2c":
        return sb3.A2C("MlpPolicy", env, **options)
    options |= {"batch_size": work.minibatch_size, "n_epochs": work.epochs}
    if peer == "sbx":
        import sbx

        return sbx.PPO("MlpPolicy", env, **options)
    if work.model == "lstm":
        from sb3_contrib import RecurrentPPO

        one_core = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=one_core, **options)
    policy = {"mlp": "MlpPolicy", "dict": "MultiInputPolicy", "cnn": "CnnPolicy"}[work.model]
    return sb3.PPO(policy, env, **options)


def train(peer: str, name: str, threads: str, steps: str) -> dict:
    torch.set_num_threads(int(threads))
    work = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as log_dir:
        model = build(peer, work, log_dir)
        model.learn(work.num_envs * work.rollout_length)  # start-up and compilation
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(int(steps), reset_num_timesteps=False)
        return {"steps_per_second": (model.num_timesteps - before) / (time.perf_counter() - began)}


def predict() -> dict:
    torch.set_num_threads(1)
    model = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    obs = model.env.reset()
    return {"microseconds": microseconds_per_call(lambda: model.predict(obs, deterministic=True))}


if __name__ == "__main__":
    print(json.dumps(predict() if sys.argv[1] == "predict" else train(*sys.argv[1:])))
