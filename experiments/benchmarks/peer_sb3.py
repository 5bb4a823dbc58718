"""Times one peer on one workload, in the peers' own environment. Prints JSON last.

Arguments: sb3|sbx WORKLOAD THREADS STEPS, or the name of another function here and its arguments
"""

import importlib
import itertools
import json
import sys
import tempfile
import time

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from workloads import WORKLOADS, Workload, microseconds_per_call


def build(peer: str, work: Workload, log_dir: str):
    env = make_vec_env(lambda: gym.make(work.env), work.num_envs, seed=0)
    options = {"n_steps": work.rollout_length, "tensorboard_log": log_dir, "device": "cpu"}
    if work.width != 64:
        options["policy_kwargs"] = {"net_arch": [work.width] * 2}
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
        model.learn(work.rollout_size)  # start-up and compilation
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(int(steps), reset_num_timesteps=False)
        return {"steps_per_second": (model.num_timesteps - before) / (time.perf_counter() - began)}


def sac(seed: str) -> dict:
    """Trains, with rl-zoo's settings, until 100 episodes of Pendulum average -200."""
    torch.set_num_threads(1)
    model = sb3.SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=int(seed), device="cpu")
    seconds = 0.0
    while True:
        began = time.perf_counter()
        model.learn(250, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        if evaluate_policy(model, make_vec_env("Pendulum-v1", 100, seed=0), 100)[0] >= -200:
            return {"steps": model.num_timesteps, "seconds": seconds}


def off_policy(library: str, loss: str, env: str, threads: str, steps: str) -> dict:
    torch.set_num_threads(int(threads))
    kind = getattr(
        importlib.import_module({"sb3": "stable_baselines3"}.get(library, library)), loss.upper()
    )
    sizes = {"policy_kwargs": {"net_arch": [64, 64]}} if loss == "dqn" else {}  # SB3's, for SBX too
    with tempfile.TemporaryDirectory() as log_dir:
        model = kind("MlpPolicy", env, tensorboard_log=log_dir, device="cpu", **sizes)
        model.learn(200)  # the random steps, start-up and compilation
        began = time.perf_counter()
        model.learn(int(steps), reset_num_timesteps=False)
        return {"steps_per_second": int(steps) / (time.perf_counter() - began)}


def curve(loss: str, env: str, steps: str, seed: str) -> dict:
    """Each training episode's end and return, and the final policy's return."""
    torch.set_num_threads(1)
    monitor = Monitor(gym.make(env))
    model = getattr(sb3, loss.upper())("MlpPolicy", monitor, seed=int(seed), device="cpu")
    model.learn(int(steps))
    return {
        "steps": list(itertools.accumulate(monitor.get_episode_lengths())),
        "seconds": monitor.get_episode_times(),
        "returns": monitor.get_episode_rewards(),
        "return": evaluate_policy(model, make_vec_env(env, 20, seed=0), 20)[0],
    }


def predict(rows: str) -> dict:
    torch.set_num_threads(1)
    model = sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    obs = model.env.reset().repeat(int(rows), 0)
    return {"microseconds": microseconds_per_call(lambda: model.predict(obs, deterministic=True))}


if __name__ == "__main__":
    other = {each.__name__: each for each in (predict, sac, off_policy, curve)}.get(sys.argv[1])
    print(json.dumps(other(*sys.argv[2:]) if other else train(*sys.argv[1:])))
