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
        for x in ("false", "auto")
    ]
    assert [rollout._stepper.mode for rollout in rollouts] == [Mode.EAGER, Mode.REPLAY]
    torch.testing.assert_close(rollouts[1].batch, rollouts[0].batch)


def test_an_env_that_branches_on_data_runs_eagerly(caplog):
    _, collector, tally = collect(env=partial(TensorCounter, fault="branch"))
    assert collector.rollout._stepper.mode == Mode.EAGER
    assert "cannot be traced" in caplog.text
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


def test_nested_spaces_and_masks_learn_record_and_clone(train, capsys):
    run = train(CARDS, "loss=ppo", "total_steps=4000", "epochs=4", "optimizer.lr=0.003")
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
    _, collector, tally = collect(*options, env=TensorCounter)
    assert collector.rollout.batch["returns"].tolist() == pytest.approx([1, 1, 1])
    collector.rollout.collect(tally, None, timestep=5)
    assert collector.rollout.batch["returns"].tolist() == pytest.approx([1.75, 1.5, 1])
