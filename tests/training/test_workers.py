"""`workers=N` for A2C and PPO."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import torch
from helpers import RAW, make_batch, make_job, result_of, same, scalars, weights
from levels import Interrupt, Level
from toys import Masked

import torchpolicy
from torchpolicy import Callback, TorchPolicy, UserError
from torchpolicy.envs.source import EnvSource
from torchpolicy.processes import workers as workers_module
from torchpolicy.processes.ranks import ALONE
from torchpolicy.training.division import count_of_workers
from torchpolicy.training.resolution import Resolved

SHORT = "rollout_length=16", "total_steps=480", "env.num_envs=5", "compile=false"
PPO = "loss=ppo", *SHORT, "minibatch_size=32", "epochs=2"


@pytest.mark.parametrize(
    ("overrides", "env", "workers"),
    [
        ([*PPO, "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=20"], None, 3),
        ([*PPO, "env.backend=tensor", "loss.target_kl=1e-5", "compile=auto"], None, 2),
        (["loss=a2c", *SHORT, "model=gru"], lambda: Masked("info"), 2),
    ],
    ids=["ppo", "tensor", "a2c"],
)
def test_the_result_is_that_of_one_worker(train, overrides, env, workers):
    one, several = (train(*overrides, f"workers={count}", env=env) for count in (1, workers))
    assert [result_of(run)["workers"] for run in (one, several)] == [1, workers]
    for name, array in weights(one).items():
        np.testing.assert_allclose(weights(several)[name], array, 1e-5, 2e-5, err_msg=name)
    assert result_of(one)["updates"] == result_of(several)["updates"]
    for tag in ("episode/return", "loss/total"):
        np.testing.assert_allclose(scalars(several)[tag], scalars(one)[tag], atol=1e-3, rtol=1e-4)


def test_a_resume_is_exact_and_may_change_their_number(train, tmp_path, capsys):
    options = *PPO, "workers=2", "eval.every=0", "eval.episodes=1"
    with pytest.raises(KeyboardInterrupt):
        torchpolicy.train([*options, f"hydra.run.dir={tmp_path}/a"], callbacks=[Interrupt(200)])
    assert result_of(tmp_path / "a")["env_steps"] < 480
    resumed = torchpolicy.train([f"resume={tmp_path}/a"])
    assert same(weights(resumed), weights(train(*options)))
    torchpolicy.train([f"resume={resumed}", "workers=1", "total_steps=560"])
    assert result_of(resumed)["env_steps"] == 560
    assert "not exact" in "".join(capsys.readouterr())


class Steers(Callback):
    def on_start(self, run):
        run.set_env_attr("level", 3.0)
        with torch.no_grad():
            run.policy.model.critic[-1].bias.fill_(5)

    def on_log(self, run, metrics):  # which changes the optimizer too
        run.policy.learn_on_batch(make_batch(run.policy, 4) | {"obs": np.ones((4, 1))})


def test_what_a_callback_changes_reaches_every_worker(tmp_path):
    options = *PPO, *RAW, "eval.episodes=0"
    one, two = (
        torchpolicy.train(
            [*options, f"workers={count}", f"hydra.run.dir={tmp_path}/{count}"],
            Level,
            callbacks=[Steers()],
        )
        for count in (1, 2)
    )
    assert {value for _, value in scalars(two)["episode/return"]} == {12}
    np.testing.assert_allclose(scalars(two)["loss/value"], scalars(one)["loss/value"], rtol=1e-4)


@pytest.mark.parametrize(("how", "message"), [("nan", r"env 2\) returned"), ("kill", "SIGKILL")])
def test_a_failure_in_another_worker_is_named_and_the_run_is_saved(tmp_path, how, message):
    leader = os.getpid()

    class FailsElsewhere(Level):
        steps = 0

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.steps += os.getpid() != leader
            if self.steps == 40 and how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            return obs, np.nan if self.steps == 40 else reward, *rest

    before = multiprocessing.active_children()
    with pytest.raises(UserError, match=message):
        torchpolicy.train([*PPO, "workers=2", f"hydra.run.dir={tmp_path}/a"], FailsElsewhere)
    assert result_of(tmp_path / "a")["env_steps"] == 160
    assert {*multiprocessing.active_children()} <= {*before}
    resumed = torchpolicy.train([f"resume={tmp_path}/a", "workers=1"], Level)
    assert result_of(resumed)["env_steps"] == 480


@pytest.mark.parametrize(
    ("overrides", "cores", "has_callbacks", "expected"),
    [
        ("", 16, False, 2),
        ("env.num_envs=64 minibatch_size=1024", 16, False, 8),
        ("env.num_envs=64 minibatch_size=1024", 3, False, 3),
        ("", 1, False, 1),
        ("env.id=CartPole-v1", 16, False, 1),
        ("env.id=CartPole-v1 minibatch_size=2048", 16, False, 2),
        ("", 16, True, 1),
        ("total_steps=50000", 16, False, 1),
        ("env.id=toys:Counter-v0", 16, False, 1),
        ("+hooks._target_=toys.Reporter", 16, False, 1),
        ("model._target_=toys.Linear", 16, False, 1),
    ],
)
def test_auto_takes_several_only_for_long_runs_of_built_in_code(
    monkeypatch, overrides, cores, has_callbacks, expected
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sysconf", lambda name: 2**20)  # a terabyte of memory
    config = make_job(
        "loss=ppo", "total_steps=1e7", "device=cpu", "env.id=Hopper-v5", *overrides.split()
    ).config
    source = EnvSource(config.env)
    policy = TorchPolicy(source.open(1, lambda row: 0).spaces, config)
    resolved = Resolved(config, policy.spaces, source)
    assert count_of_workers(policy, resolved, None, ALONE, has_callbacks) == expected


def test_an_error_in_a_callback_leaves_an_exact_resume(train, tmp_path):
    class Fails(Callback):
        def on_log(self, run, metrics):
            assert run.steps < 200

    options = *PPO, "workers=2", "eval.episodes=0"
    with pytest.raises(AssertionError):
        torchpolicy.train([*options, f"hydra.run.dir={tmp_path}/a"], callbacks=[Fails()])
    assert same(weights(torchpolicy.train([f"resume={tmp_path}/a"])), weights(train(*options)))


def test_a_message_that_overtakes_a_late_arrival_is_not_lost(monkeypatch):
    monkeypatch.setattr(workers_module, "SECONDS_BETWEEN_CHECKS", 0.001)
    arrivals = [multiprocessing.Semaphore(0) for _ in range(3)]
    leader, follower = multiprocessing.Pipe()
    last = workers_module.Workers(2, arrivals, leader=follower)
    arrivals[2].release()  # rank 0 has arrived, and gone on
    leader.send("weights")
    threading.Timer(0.05, arrivals[2].release).start()
    last.meet()
    assert follower.poll() and last.broadcast(None) == "weights"


def test_more_workers_than_envs_are_refused(train):
    with pytest.raises(UserError, match="there are only 5 envs"):
        train(*PPO, "workers=6")
