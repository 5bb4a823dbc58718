import numpy as np
import pytest
from commands import command
from gymnasium import spaces
from helpers import configure, result_of, same, weights
from levels import Interrupt
from toys import Strict

import torchpolicy
from torchpolicy import Callback, UserError
from torchpolicy.runs import checkpoints

SMALL = "model.hidden=[16]", "dynamics.hidden=[16]", "dynamics.members=2", "minibatch_size=16"
SMALL += "imagination.num_envs=8", "compile=false", "eval.episodes=0"
TINY = "loss=dyna_sac", *SMALL, "dynamics.every=20", "dynamics.updates=3", "total_steps=80"
TINY += "replay.updates_per_step=0.5", "replay.start=20"


class StopAtOnce(Callback):
    def on_start(self, run):
        run.stop()


def body(joints):
    return lambda: Strict(action_space=spaces.Box(-1, 1, (joints,)))


@pytest.mark.parametrize(
    ("joints", "overrides", "planner"),
    [
        (3, [], "sac"),
        (3, ["loss.gamma=0.9", "model.hidden=[8]", "dynamics.updates=2", "planner=auto"], "sac"),
        (1, [], "ppo"),
        (3, ["planner=ppo"], "ppo"),
        (3, ["imagination.iterations=2"], "ppo"),
    ],
)
def test_a_larger_body_gets_sac(tmp_path, joints, overrides, planner):
    options = ["loss=dyna", "compile=false", "eval.episodes=0", *overrides]
    options.append(f"hydra.run.dir={tmp_path}/run")
    run = torchpolicy.train(options, body(joints), callbacks=[StopAtOnce()])
    assert result_of(run)["planner"] == planner
    if "loss.gamma=0.9" in overrides:
        config = torchpolicy.load(run).config
        assert (config.to_dict()["loss"]["gamma"], config.model.hidden) == (0.9, [8])


def test_the_policy_learns_from_imagined_steps_alone(train):
    paying = lambda: Strict(action_space=spaces.Box(0, 10, (2,)), reward=lambda a: a[0] - a[1])  # noqa: E731
    options = "imagination.share=1", "dynamics.updates=150", "dynamics.optimizer.lr=0.02"
    options += "replay.start=60", "total_steps=100", "replay.updates_per_step=3", "loss.gamma=0.5"
    options += "dynamics.every=200", "optimizer.lr=2e-2", "model.critic_hidden=[16]"
    run = train(*TINY, *options, env=paying)
    assert torchpolicy.load(run).predict(np.zeros(2))[0] == pytest.approx([10, 0], abs=1.5)
    predicted = torchpolicy.load_dynamics(run).predict(np.zeros((2, 2)), [[2, 5], [8, 4]])
    assert predicted.reward == pytest.approx([-3, 4], abs=0.7)


@pytest.mark.parametrize("step", [10, 50])
def test_a_resume_is_exact(train, tmp_path, step):
    options = *TINY, "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=18"
    with pytest.raises(KeyboardInterrupt):
        torchpolicy.train([*options, f"hydra.run.dir={tmp_path}/a"], callbacks=[Interrupt(step)])
    assert same(weights(torchpolicy.train([f"resume={tmp_path}/a"])), weights(train(*options)))


def test_real_steps_outlive_an_error(train, tmp_path):
    def pays(action):
        calls.append(action)
        return 1 / (36 - len(calls))

    calls = []
    with pytest.raises(ZeroDivisionError):
        train(*TINY, env=lambda: Strict(action_space=spaces.Box(-1, 1, (1,)), reward=pays))
    saved = checkpoints.read(checkpoints.find(tmp_path / "run0"))["training"]["algorithm"]
    assert np.array_equal(saved["steps"]["columns"]["action"], calls[:35])


def test_it_acts_at_random_until_a_reward_differs(train):
    options = *TINY, "total_steps=200", "optimizer.lr=0.03", "replay.updates_per_step=1"
    saved = checkpoints.load(train(*options, env=body(3)), "latest")["training"]["algorithm"]
    assert saved["steps"]["columns"]["action"][100:].std() == pytest.approx(3**-0.5, abs=0.05)


def test_a_sweep_keeps_its_names_and_an_experiment_its_values(tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [override /loss: dyna]\nloss: {gamma: 0.9}\n"
    (tmp_path / "conf/experiment/mine.yaml").write_text(text)
    options = "experiment=mine", "env.id=Hopper-v5", "total_steps=10", "dynamics.updates=1"
    options += "compile=false", "eval.episodes=0", "seed=1,2", "hydra.sweep.dir=all"
    code, output = command("train", "--config-dir", "conf", "-m", *options, cwd=tmp_path)
    assert code == 0, output
    loss = torchpolicy.load(tmp_path / "all/1_seed-2").config.to_dict()["loss"]
    assert (loss["algorithm"], loss["gamma"]) == ("dyna_sac", 0.9)


def test_the_work_stays_bounded_as_the_run_grows():
    short, long = (configure("loss=dyna_sac", f"total_steps={n}").settings for n in (1e4, 1e6))
    assert short.replay.updates_per_step > long.replay.updates_per_step == 1
    assert short.dynamics.every < long.dynamics.every


def test_sacs_keys_name_the_loss_that_has_them():
    with pytest.raises(UserError, match="loss=dyna_sac"):
        configure("loss=dyna", "replay.updates_per_step=2")
