"""Runs the examples of docs/research.md from a folder of their own."""

import re
import shlex
import sys

import numpy as np
import pytest
from helpers import ROOT, result_of, same, scalars, weights
from toys import SignalAt

import torchpolicy

PAGE = (ROOT / "docs/research.md").read_text()
COMMANDS = re.findall(r"^torchpolicy train (?:--config-dir my_conf )?(.*)", PAGE, re.MULTILINE)
HEAD, RND, GROUPS, ELITE = map(shlex.split, COMMANDS)


@pytest.fixture
def train(train, tmp_path, monkeypatch):
    for name, code in re.findall(r"```\w+\n# (my_\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda *overrides: train(*overrides, config_dir=tmp_path / "my_conf")
    for name in ("my_head", "my_rnd", "my_algorithm"):
        sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.parametrize("example", [RND, HEAD, ELITE], ids=["rnd", "head", "algorithm"])
def test_each_compiles_and_resumes_exactly(train, tmp_path, example):
    options = [*example, "compile=true", "rollout_length=16", "total_steps=1024"]
    options.append("+hooks._target_=toys.SignalAt")
    whole, run = train(*options), tmp_path / "stopped"
    SignalAt.countdown = 30
    with pytest.raises(KeyboardInterrupt):
        train(*options, f"hydra.run.dir={run}")
    assert 0 < result_of(run)["env_steps"] < 1024
    torchpolicy.train([f"resume={run}"])
    assert same(weights(run), weights(whole))
    assert result_of(whole)["update_mode"] == result_of(run)["update_mode"] == "compiled"
    assert not re.search("eagerly|not exact", (run / "train.log").read_text())


def test_groups_can_be_typed(train):
    assert result_of(train(*GROUPS))["updates"] > 0


def test_the_head_learns_to_predict(train):
    errors = scalars(train(*HEAD, "total_steps=8192", "schedule=constant"))["loss/prediction"]
    assert errors[-1][1] < errors[0][1] / 3


def test_the_algorithm_learns_and_its_settings_are_checked(train):
    run = train(*ELITE, "total_steps=40000", "eval.episodes=10")
    assert result_of(run)["eval_return_mean"] > 100
    with pytest.raises(torchpolicy.UserError, match="elite_share=2 is not possible"):
        train(*ELITE, "elite_share=2")
    with pytest.raises(torchpolicy.UserError, match="minibatch_size has no effect"):
        train(*ELITE, "+minibatch_size=2")
    del sys.modules["my_algorithm"]
    torchpolicy.load(run).compute_actions(np.zeros((1, 4)))
    assert "my_algorithm" not in sys.modules


def first_goal(logged):
    return next((step for step, length in logged["episode/length"] if length < 200), 32768)


@pytest.mark.slow
def test_distillation_finds_the_goal_before_ppo_and_logs_the_envs_returns(train):
    options = "env.id=MountainCar-v0", "total_steps=24576", "log_every=2048", "schedule=constant"
    curious, plain = (
        [scalars(train(*which, *options, f"seed={seed}")) for seed in range(3)]
        for which in (RND, ["loss=ppo"])
    )
    assert sum(map(first_goal, curious)) < sum(map(first_goal, plain))
    for logged in curious:
        assert [(step, -x) for step, x in logged["episode/return"]] == logged["episode/length"]
        assert min(value for _, value in logged["rnd/bonus"]) > 0.01
