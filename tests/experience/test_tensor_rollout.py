from functools import partial

import numpy as np
import pytest
import torch
from helpers import collect, result_of, same, scalars
from tensor_toys import Cards, TensorCounter
from toys import Counter, SignalAt

import torchpolicy
from torchpolicy import UserError, commands
from torchpolicy.fastpath import Mode

CARDS = "env.id=tensor_toys:Cards-v0"
MEMORY = "model=lstm", "model.prev_action=true", "model.prev_reward=true"


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize(
    "overrides",
    [("compile=false",), MEMORY, ("env.reward_clip=0.5",)],
    ids=["eager", "lstm", "mlp"],
)
@pytest.mark.parametrize("terminates", [False, True])
def test_the_batch_is_that_of_gymnasiums_env(overrides, terminates, length):
    options = *overrides, "env.num_envs=3", f"rollout_length={length}"
    (_, ours, our_tally), (_, theirs, their_tally) = (
        collect(*options, env=partial(kind, terminates=terminates, truncates=True))
        for kind in (TensorCounter, Counter)
    )
    torch.testing.assert_close(ours.rollout.batch, theirs.rollout.batch)
    assert our_tally.rows == their_tally.rows


def test_a_step_is_one_graph_in_every_mode():
    """So nothing in it reads a tensor's value, which on a GPU would have to wait for it."""
    rollouts = [
        collect(CARDS, "loss=ppo", "rollout_length=16", f"compile={x}")[1].rollout
        for x in ("false", "true")
    ]
    assert [rollout._stepper.mode for rollout in rollouts] == [Mode.EAGER, Mode.REPLAY]
    torch.testing.assert_close(rollouts[1].batch, rollouts[0].batch)


def test_an_env_that_branches_on_data_runs_eagerly(caplog):
    _, algorithm, tally = collect("compile=true", env=partial(TensorCounter, fault="branch"))
    assert algorithm.rollout._stepper.mode == Mode.EAGER
    assert "Use torch.where" in caplog.text
    assert set(tally.rows["episode/return", "episode/length"]) == {(3, 3)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reward", r"\(env 1\) returned NaN in its reward at step 2"),
        ("observation", r"\(env 1\) returned NaN in its observation at step 2"),
        ("shape", r"returned shape \(\) as its reward.\nFor these 8 envs"),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(UserError, match=message):
        collect(env=partial(TensorCounter, fault=fault))


@pytest.mark.parametrize(
    ("method", "code", "message"),
    [
        ("reset", lambda _, rng, n: np.zeros((n, 1), int), "floats as its state.*\n.*in reset"),
        ("reset", lambda _, rng, n: (np.zeros((n, 1)), {}), "reset must return an array"),
        ("reset", torchpolicy.TensorEnv.reset, "needs a method reset"),
        (
            "noise",
            lambda self, rng, n: setattr(self, "length", self.length + 1),
            "sets self.length",
        ),
        ("step", lambda _, x, *rest: (x, x[:, 0] > 1, x[:, 0]), "floats as its terminated"),
        ("step", lambda _, x, *rest: ({}, x[:, 0], x[:, 0] > 1), "NoneType as its state"),
        ("__init__", lambda _: None, r"first call super\(\).__init__"),
    ],
)
def test_a_mistake_is_refused(method, code, message):
    class Halves(TensorCounter):
        def step(self, state, action, noise):
            return super().step(state + 0.5, action, noise)

    with pytest.raises(UserError, match=message):
        collect("compile=true", env=type("Mistaken", (Halves,), {method: code}))


def test_a_resume_keeps_the_envs_buffers_and_knows_torchs_generator(train, capsys):
    options = "loss=a2c", "env.id=tensor_toys:Ageing-v0", "schedule=constant"
    whole, half = (train(*options, f"total_steps={steps}") for steps in (512, 256))
    torchpolicy.train([f"resume={half}", "total_steps=512"])
    assert same(torchpolicy.load(half).get_weights(), torchpolicy.load(whole).get_weights())
    assert "not exact" not in capsys.readouterr().out
    torchpolicy.train([f"resume={train(*options, '+env.kwargs.random=true')}", "total_steps=300"])
    assert "not exact" in capsys.readouterr().out


def test_nested_spaces_and_masks_learn_record_and_clone(train, capsys):
    run = train(CARDS, "loss=ppo", "total_steps=4000", "optimizer.lr=0.003")
    obs = {"card": [1, 2, 3], "x": np.zeros((3, 2))}
    actions = torchpolicy.load(run).compute_actions(obs, action_mask=np.ones((3, 4)))[0]
    assert actions["name"].tolist() == [1, 2, 3]
    logged = scalars(run)
    assert logged["eval/return"] == logged["eval/length"]
    commands.record(run, None, "mine/cards-v0", 3, False, None, None)
    clone = train("loss=bc", "data.source=mine/cards-v0")
    assert result_of(clone)["eval_env_steps"] > 0
    with pytest.raises(UserError, match="cannot be filmed"):
        train(CARDS, "loss=a2c", "eval.video=true")


def test_dyna_takes_its_real_steps_in_one(train):
    sizes = "dynamics.updates=1", "imagination.iterations=1", "imagination.num_envs=4"
    run = train("loss=dyna", "total_steps=20", *sizes, env=partial(TensorCounter, truncates=True))
    assert scalars(run)["episode/return"][0][1] == 3


def test_stopping_changes_nothing(train, tmp_path):
    options = "loss=a2c", "env.num_envs=2", "rollout_length=3", "total_steps=60", *MEMORY
    whole = train(*options, env=Cards)
    SignalAt.countdown = 4
    with pytest.raises(KeyboardInterrupt):
        train(*options, "+hooks._target_=toys.SignalAt", f"hydra.run.dir={tmp_path}/a", env=Cards)
    run = torchpolicy.train([f"resume={tmp_path}/a"], Cards)
    assert same(torchpolicy.load(run).get_weights(), torchpolicy.load(whole).get_weights())
    assert result_of(run)["resume_env_steps"] == 0


def test_gamma_follows_its_schedule():
    options = "env.num_envs=1", "rollout_length=3", "loss.gamma=[[0,0],[10,1]]", "loss.gae_lambda=1"
    _, algorithm, _ = collect(*options, env=TensorCounter)
    assert algorithm.rollout.batch["returns"].tolist() == pytest.approx([1, 1, 1])
    algorithm.rollout.collect(timestep=5)
    assert algorithm.rollout.batch["returns"].tolist() == pytest.approx([1.75, 1.5, 1])
