import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import configure, result_of, scalars

import torchpolicy
from torchpolicy import TorchPolicy
from torchpolicy.algorithms.a3c.shared_memory import SharedMemoryServer, share
from torchpolicy.algorithms.a3c.worker import Worker
from torchpolicy.devices import CPU
from torchpolicy.envs.source import EnvSource


def recorded(folder):
    """By seed: the observations, the process and its thread count."""
    return {file.name: np.loadtxt(file, ndmin=2).T for file in folder.iterdir()}


def two_workers(*overrides):
    config = configure("env.num_envs=2", "rollout_length=50", "compile=false", *overrides)
    source = EnvSource(config.env)
    central = TorchPolicy(source.open(1, lambda row: 0).spaces, config)
    shared, workers = share(central, 0), []
    for _ in range(2):  # both as the first, which leaves the log level alone
        worker = Worker(central.state(), {}, source, central.modes, 1, CPU, len(workers), index=0)
        workers.append((worker, SharedMemoryServer(shared, worker)))
    return central, workers


def test_the_normalizer_counts_every_workers_rows_once(tmp_path):
    recorder = "env.id=toys:Recorder-v0", f"+env.kwargs.folder={tmp_path}"
    central, workers = two_workers(*recorder, "forgetting.observations=0")
    for _ in range(5):
        for worker, server in workers:
            server.push(worker.gradient(0, 0))
    seen = np.concatenate([stream[0] for stream in recorded(tmp_path).values()])
    normalizer = central.network.normalizers["obs"]
    assert normalizer.count == len(seen) == 1000
    assert normalizer.mean.item() == pytest.approx(seen.mean(), rel=1e-12)
    assert normalizer.var.item() == pytest.approx(seen.var(), rel=1e-9)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop"])
def test_workers_share_one_optimizer_and_know_their_staleness(optimizer):
    central, workers = two_workers(f"optimizer={optimizer}", "schedule=constant")
    alone, staleness = TorchPolicy(central.spaces, central.config), []
    for index in (0, 0, 1, 0, 1, 1):
        worker, server = workers[index]
        gradient = worker.gradient(0, 0)
        staleness.append(server.push(gradient)[1])
        alone.updater.apply(gradient, 0)
        torch.testing.assert_close(central.updater.flat, alone.updater.flat, atol=0, rtol=0)
        assert worker.policy.updater.flat.equal(central.updater.flat)
    assert staleness == [0, 0, 2, 1, 1, 0]


def test_every_env_has_its_own_repeatable_stream(train, tmp_path):
    streams = []
    for index, seed in enumerate((0, 1, 0)):
        (folder := tmp_path / f"streams{index}").mkdir()
        env = "env.id=toys:Recorder-v0", f"+env.kwargs.folder={folder}", "env.num_envs=2"
        run = train(*env, "workers=2", f"seed={seed}", "total_steps=4000", "compile=false")
        streams.append({tuple(stream[0][:5]) for stream in recorded(folder).values()})
        counted = torchpolicy.load(run).network.normalizers["obs"].count
        assert counted == result_of(run)["env_steps"]
    assert len(streams[0] | streams[1]) == 2 * (4 + 2)  # training's, and evaluation's own
    assert streams[0] == streams[2]


def test_a_slow_worker_does_not_hold_up_the_others(train, tmp_path):
    (folder := tmp_path / "streams").mkdir()
    env = "env.id=toys:OneSlowWorker-v0", f"+env.kwargs.folder={folder}", "env.num_envs=1"
    run = train(
        *env,
        "rollout_length=5",
        "total_steps=2000",
        "eval.episodes=1",
        "log_every=5",
        "compile=false",
    )
    *_, slow, fast = sorted(len(stream[0]) for stream in recorded(folder).values())
    assert slow + fast == result_of(run)["env_steps"]
    assert fast > 3 * slow
    assert max(value for _, value in scalars(run)["a3c/staleness"]) > 0


def test_batch_norm_statistics_reach_the_checkpoint(train):
    weights = torchpolicy.load(train("model._target_=toys.Regularized")).get_weights()
    assert weights["model.norm.num_batches_tracked"] > 0


def test_an_env_from_an_unguarded_script_reaches_the_workers(tmp_path):
    script = """
import gymnasium as gym, torchpolicy
class Generous(gym.RewardWrapper):
    def reward(self, reward):
        return 1000.0
print("the script ran")
overrides = ["total_steps=200", "hydra.run.dir=run", "env.backend=async", "env.num_envs=1"]
overrides += ["workers=1", "compile=false"]
torchpolicy.train(overrides, env=lambda: Generous(gym.make("CartPole-v1")))
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.count("the script ran") == 1
    assert all(value > 5000 for _, value in scalars(tmp_path / "run")["episode/return"])
