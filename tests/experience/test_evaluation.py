"""Evaluation scores what it says, and leaves training alone."""

import csv
import random
import re

import gymnasium as gym
import numpy as np
import pytest
from helpers import result_of, same, scalars, weights
from toys import Const, Counter, Global

import torchpolicy
from torchpolicy import cli
from torchpolicy.reports.report import report

PPO = "loss=ppo", "rollout_length=25", "epochs=1", "total_steps=1000"


class OwnGenerator(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.RandomState(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.rng.rand() + self.np_random.random()])


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("make", [Global, lambda: Global(seeds=True), OwnGenerator])
def test_training_is_the_same_with_or_without_evaluation(train, make, num_envs):
    options = *PPO, f"env.num_envs={num_envs}", "eval.every=200"
    runs = [train(*options, f"eval.episodes={count}", env=make) for count in (3, 0)]
    assert same(*map(weights, runs))
    assert [step for step, _ in scalars(runs[0])["eval/return"]] == [200, 400, 600, 800, 1000]


def test_an_env_that_seeds_numpy_never_repeats_a_start(train):
    starts = []
    kinds = iter([[]] * 2 + [starts] * 8)  # evaluation's come first
    train(*PPO, "eval.every=200", env=lambda: Global(True, next(kinds)))
    assert len(set(starts)) == len(starts) == 328


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_global_draws_give_the_same_episodes_each_time(train, capsys, backend):
    options = "env.id=toys:Global-v0", f"env.backend={backend}", "env.num_envs=2"
    run = train(*PPO, *options, "eval.every=500")
    (first, last) = (score for _, score in scalars(run)["eval/return"])
    cli.main(["evaluate", str(run)])
    assert first == last and f"mean return {last:.2f}" in capsys.readouterr().out


class Robot(Counter):
    """There is only one, and it must not be reset in the middle of an episode."""

    open = made = 0

    def __init__(self):
        super().__init__(length=7)
        assert not Robot.open, "already connected"
        Robot.open, Robot.made, self.t, self.cut = 1, Robot.made + 1, 0, 0

    def reset(self, *, seed=None, options=None):
        self.cut += 0 < self.t < 7
        return super().reset(seed=seed)

    def close(self):
        Robot.open, Robot.cut = Robot.open - 1, self.cut


@pytest.mark.parametrize(
    "overrides",
    [
        [*PPO, "eval.every=200"],
        [*PPO, "eval.episodes=0"],
        ["loss=dyna", "total_steps=30", "eval.every=10", "dynamics.updates=1", "compile=false"],
    ],
)
def test_one_env_serves_training_and_evaluation(train, overrides):
    Robot.made = 0
    small = ["imagination.iterations=1"] * ("loss=dyna" in overrides)
    run = train(*overrides, *small, "env.num_envs=1", env=Robot)
    logged, evaluates = scalars(run), "eval.episodes=0" not in overrides
    assert (Robot.made, Robot.open, Robot.cut) == (1, 0, evaluates)  # the last, when training ends
    assert {length for _, length in logged["episode/length"]} == {7}
    assert [length for _, length in logged.get("eval/length", [])][:3] == [7] * 3 * evaluates


def test_a_run_on_one_env_object_resumes_exactly(train):
    env = gym.make("CartPole-v1")
    options = *PPO, "env.num_envs=1", "schedule=constant", "eval.every=200"
    whole, half = (train(*options, f"total_steps={n}", env=lambda: env) for n in (1000, 500))
    torchpolicy.train([f"resume={half}", "total_steps=1000"], lambda: env)
    assert same(weights(half), weights(whole))


def test_a_borrowed_env_never_repeats_its_episodes(train):
    class Deck(Robot):
        """Its randomness is out of reach."""

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.draw = random.Random(seed).random
            starts.extend([self.draw()] * (seed is None))
            return super().reset(seed=seed)

    starts = []
    train(*PPO, "env.num_envs=1", "eval.every=100", "eval.episodes=1", env=Deck)
    assert len(starts) > 140 and len(starts) - len(set(starts)) == 9  # evaluation's own, again


def test_a_wrapper_may_outlast_a_time_limit(train):
    class Halved(gym.Wrapper):
        waits = False

        def step(self, action):
            self.waits = not self.waits
            return (np.ones(1), 0, False, False, {}) if self.waits else self.env.step(action)

    run = train("loss=a2c", env=lambda: Halved(gym.wrappers.TimeLimit(Const(), 20)))
    assert (result_of(run)["eval_return_mean"], result_of(run)["eval_episodes_cut"]) == (20, 0)


@pytest.mark.parametrize("overrides", [["loss=a3c", "workers=1"], ["loss=a2c"]])
def test_an_env_that_is_given_again_is_not_closed_first(train, overrides):
    class Closing(Counter):
        def close(self):
            self.step = None

    env = Closing() if "loss=a3c" in overrides else gym.vector.SyncVectorEnv([Closing])
    run = train(*overrides, "env.num_envs=1", "eval.episodes=0", env=lambda: env)
    assert result_of(run)["status"] == "finished"


def test_another_env_is_evaluated_as_it_is_registered(train, capsys):
    run = train("loss=a2c", "env.id=toys:Split-v0", "+env.kwargs.split=train")
    cli.main(["evaluate", str(run), "--env=toys:TestSplit-v0"])
    assert "mean return 7.00" in capsys.readouterr().out


def test_an_endless_env_is_evaluated_for_less_than_it_trains(train, tmp_path, capsys):
    options = "loss=a2c", "total_steps=20480", "eval.every=null", "eval.episodes=10"
    result = result_of(train(*options, env=Const))
    assert result["eval_env_steps"] < result["env_steps"]
    assert (result["eval_return_mean"], result["eval_episodes_cut"]) == (10_240, 1)
    assert "were cut" in capsys.readouterr().out
    report(tmp_path, None)
    assert "were cut in 1 of its runs" in capsys.readouterr().out
    (row,) = csv.DictReader((tmp_path / "report/runs.csv").read_text().splitlines())
    assert row["eval_episodes_cut"] == "1"


@pytest.mark.parametrize(("length", "evaluations"), [(5, 10), (300, 5)])
def test_costly_evaluations_are_made_less_often_and_never_cut(train, length, evaluations):
    options = *PPO, "total_steps=4000", "eval.every=null"
    run = train(*options, env=lambda: gym.wrappers.TimeLimit(Const(), length))
    assert [x for _, x in scalars(run)["eval/length"]] == [length] * evaluations
    assert result_of(run)["eval_env_steps"] < 4000


def test_the_progress_line_shows_the_newest_evaluation(train):
    run = train(*PPO, "eval.every=200", "optimizer.lr=0.01")
    lines = re.findall(r"([\d,]+)/1,000 steps.* eval (\S+)", (run / "train.log").read_text())
    assert lines == [(f"{step:,}", f"{x:.4g}") for step, x in scalars(run)["eval/return"]]
