import gymnasium as gym
import numpy as np
import pytest
from helpers import result_of, same, scalars, weights
from levels import Interrupt
from toys import Cue, Masked

import torchpolicy
from torchpolicy import UserError
from torchpolicy.config.targets import name_of
from torchpolicy.runs import checkpoints

QUICK = "loss=dagger", "minibatch_size=64", "rollout_length=50"


def balance(obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


class Integrator:
    """Its action depends on the whole episode so far."""

    calls = 0

    def __init__(self, gain=0.01):
        self.gain = gain

    def reset(self):
        self.total = 0.0

    def __call__(self, obs):
        Integrator.calls += 1
        self.total += float(obs[2])
        return self.gain * self.total


class Remembers:
    def reset(self):
        self.sign = None

    def __call__(self, obs):
        self.sign = int(obs[0] > 0) if self.sign is None else self.sign
        return self.sign


def labelled(run):
    return checkpoints.load(run, "latest")["training"]["algorithm"]["labelled"]["columns"]


def of(expert, tmp_path, *overrides, name="run", **options):
    named = f"data.expert='{name_of(expert)}'", f"hydra.run.dir={tmp_path}/{name}"
    short = "eval.every=0", "eval.episodes=2"
    return torchpolicy.train([*QUICK, *short, *named, *overrides], **options)


def test_it_learns_from_a_function_and_then_teaches_as_a_run(tmp_path, train):
    settings = {"loss": "dagger", "data.expert": balance, "env.id": "CartPole-v1", "eval.every": 0}
    run = torchpolicy.train(settings | {"total_steps": 500, "hydra.run.dir": tmp_path / "a"})
    assert result_of(run)["eval_return_mean"] == 500
    assert result_of(run)["labels"] == scalars(run)["dagger/labels"][-1][1] == 500

    pupil = train(*QUICK, f"data.expert={run}", "env.num_envs=4", "updates_per_step=0.1")
    rows = {name: x.reshape(200, -1) for name, x in labelled(pupil).items()}
    assert (torchpolicy.load(run).compute_actions(rows["obs"])[0] == rows["action"][:, 0]).all()
    assert result_of(pupil)["env"] == "CartPole-v1"


@pytest.mark.parametrize("share", [0, 1])
def test_the_expert_labels_every_step_whoever_acts(tmp_path, share):
    taken = []

    def env():
        inner = gym.make("CartPole-v1")
        return gym.wrappers.TransformAction(inner, lambda a: taken.append(a) or a, None)

    options = "total_steps=40", f"data.expert_share={share}", "eval.episodes=0", "compile=false"
    rows = labelled(of(balance, tmp_path, *options, env=env))
    labels = rows["action"].ravel().tolist()
    assert labels == [balance(obs) for obs in rows["obs"][:, 0]]
    assert (taken[-40:] == labels) == bool(share)


def test_a_resume_is_exact_with_an_expert_that_keeps_state(tmp_path):
    options = "env.id=Pendulum-v1", "total_steps=300", "updates_per_step=0.2", "compile=false"
    Integrator.calls = 0
    with pytest.raises(KeyboardInterrupt):
        of(Integrator, tmp_path, *options, name="a", callbacks=[Interrupt(230)])
    resumed = torchpolicy.train([f"resume={tmp_path}/a"])
    assert 300 < result_of(resumed)["labels"] == Integrator.calls < 400
    whole = of(Integrator, tmp_path, *options)
    assert same(labelled(resumed), labelled(whole)) and same(weights(resumed), weights(whole))


def test_a_recurrent_learner_copies_an_expert_that_remembers(tmp_path):
    options = "model=gru", "model.sequence_length=8", "total_steps=200", "eval.episodes=20"
    assert result_of(of(Remembers, tmp_path, *options, env=Cue))["eval_return_mean"] == 1


def test_clipped_labels_are_counted_and_a_later_run_takes_the_env_and_model(tmp_path):
    options = "total_steps=5", "compile=false"
    first = of(lambda obs: 500, tmp_path, *options, "env.id=Pendulum-v1", "model.components=2")
    assert result_of(first)["clipped_labels"] == 5
    later = of(lambda obs: 0, tmp_path, *options, f"init_from={first}", name="later")
    assert (result_of(later)["env"], result_of(later)["clipped_labels"]) == ("Pendulum-v1", 0)


def test_episodes_restart_in_the_first_half_of_the_run(tmp_path):
    options = "env.id=Pendulum-v1", "total_steps=50", "restart_every=10", "compile=false"
    starts = labelled(of(lambda obs: 0, tmp_path, *options))["episode_start"]
    assert np.flatnonzero(starts).tolist() == [0, 10, 20]


def test_masks_bind_the_expert_too(tmp_path):
    def legal(obs, action_mask):
        return action_mask.argmax()

    options = "total_steps=50", "compile=false"
    assert result_of(of(legal, tmp_path, *options, env=lambda: Masked("info")))["labels"] == 50
    with pytest.raises(UserError, match="the env's mask forbids"):
        of(lambda obs: 0, tmp_path, *options, name="b", env=lambda: Masked("info"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=CartPole-v1", "needs an expert to ask"),
        ("data.expert=numpy.ravel", "needs an env to act in"),
        ("data.expert=numpy.ravel env.id=CartPole-v1", "Return one action for one observation"),
        ("data.expert=numpy.ravel env.id=CartPole-v1 env.num_envs=2", "Use env.num_envs=1"),
        ("data.expert=numpy.nothing env.id=CartPole-v1", "cannot import data.expert"),
        ("data.expert=toys.doubled env.id=CartPole-v1", "with one observation: missing"),
        ("data.expert=toys.Reporter env.id=CartPole-v1", "needs a method __call__"),
        ("data.expert=outputs/nowhere", "outputs/nowhere"),
    ],
)
def test_mistakes_are_named(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train("loss=dagger", "compile=false", *overrides.split())


def test_an_expert_of_another_env_is_refused(train):
    other = train("loss=a2c", "env.id=Acrobot-v1", "compile=false", "eval.episodes=0")
    with pytest.raises(UserError, match="the env does not fit the policy"):
        train("loss=dagger", f"data.expert={other}", "env.id=CartPole-v1")


def test_a_run_from_elsewhere_cannot_name_any_function_as_its_expert(tmp_path):
    run = of(balance, tmp_path, "env.id=CartPole-v1", "total_steps=2", "compile=false")
    state = checkpoints.load(run, "latest")
    state["config"]["data"]["expert"] = "os.system"
    checkpoints.write(checkpoints.path_in(run, "latest"), state)
    with pytest.raises(UserError, match=r"names os\.system as its data\.expert"):
        torchpolicy.train([f"resume={run}", "total_steps=4"])
    assert np.isfinite(torchpolicy.load(run).predict(np.zeros(4))[0])
