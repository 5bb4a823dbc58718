from functools import partial

import numpy as np
import pytest
import torch
from helpers import CHOICE, RAW, VECTOR, collect, make_batch, make_policy, result_of, sample
from toys import Counter

from torchpolicy import UserError

PREVIOUS = "model.prev_action=true", "model.prev_reward=true"


@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_a_sequence_equals_its_steps_and_a_new_episode_starts_fresh(core):
    policy = make_policy(f"model={core}", *PREVIOUS, "loss.normalize_advantages=false")
    obs, previous = sample(VECTOR, 2, 6), sample(CHOICE, 2, 6)
    rewards, starts = np.arange(12.0).reshape(2, 6), np.zeros((2, 6), bool)
    starts[:, 0] = starts[1, 3] = True
    state, steps = policy.get_initial_state(2), []
    for t in range(6):
        given = {"prev_actions": previous[:, t], "prev_rewards": rewards[:, t]}
        actions, state, extra = policy.compute_actions(
            obs[:, t], state, explore=True, episode_start=starts[:, t], **given
        )
        steps.append((actions, extra["logp"], extra["value"]))
    actions, logp, values = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
    assert policy.compute_actions(obs[1:, 3])[2]["value"] == pytest.approx(values[1, 3], abs=1e-6)

    batch = {"obs": obs, "actions": actions, "logp": logp, "returns": values}
    batch |= {"advantages": np.ones((2, 6)), "episode_start": starts}
    statistics = policy.compute_gradients(
        batch | {"prev_actions": previous, "prev_rewards": rewards}
    )
    assert statistics[1]["loss/value"] < 1e-12
    assert statistics[1]["loss/policy"] == pytest.approx(-1, abs=1e-6)


@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_training_sequences_reproduce_what_was_acted_on(core):
    sizes = "rollout_length=16", "model.sequence_length=4", "minibatch_size=16", "env.num_envs=3"
    env = partial(Counter, length=7, terminates=False, truncates=True)
    options = "loss=ppo", f"model={core}", "loss.normalize_advantages=false", *PREVIOUS, *RAW
    _, algorithm, _ = collect(*options, *sizes, env=env)
    learner = algorithm.minibatches._learner
    found = [learner.gradient(0, rows).statistics for rows in algorithm.minibatches._rows]
    columns = zip(*found, strict=True)
    means = dict(zip(learner.tags, map(np.mean, columns), strict=True))
    # With the same values as in the rollout, the critic's error is exactly the advantage.
    advantages = algorithm.rollout.batch["advantages"]
    assert means["loss/value"] == pytest.approx(advantages.square().mean().item(), rel=1e-5)
    assert means["loss/policy"] == pytest.approx(-advantages.mean().item(), rel=1e-5)


def test_a_time_limit_bootstraps_from_the_old_episodes_state():
    sizes = "rollout_length=4", "env.num_envs=1", "loss.gamma=1", "loss.gae_lambda=0"
    env = partial(Counter, terminates=False, truncates=True)
    policy, algorithm, _ = collect("model=lstm", "model.prev_reward=true", *sizes, *RAW, env=env)
    state = None
    for t in range(4):
        _, state, extra = policy.compute_actions([[t]], state, prev_rewards=[min(t, 1)])
    assert algorithm.rollout.batch["returns"][2] == pytest.approx(1 + extra["value"][0], abs=1e-6)


@pytest.mark.parametrize("padding", [1000, np.nan])
def test_padding_changes_nothing(padding):
    policy = make_policy("model=lstm")
    batch = make_batch(policy, 3, 5)
    valid = np.arange(5) < np.array([[5], [2], [4]])

    def padded_with(value):
        arrays = {name: array.astype(float) for name, array in batch.items()}
        for array in arrays.values():
            array[~valid] = value
        return policy.compute_gradients(arrays | {"valid": valid})

    (first, statistics), (second, again) = padded_with(0), padded_with(padding)
    assert statistics == again
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))

    short = {name: array[1:2, :2] for name, array in batch.items()}
    long = {name: array[1:2] for name, array in batch.items()} | {"valid": valid[1:2]}
    for a, b in zip(*(policy.compute_gradients(each)[0] for each in (short, long)), strict=True):
        torch.testing.assert_close(a, b)


def test_a_wrong_state_is_refused():
    policy = make_policy("model=lstm", "model.prev_action=true")
    assert policy.is_recurrent()
    assert [state.shape for state in policy.get_initial_state(3)] == [(3, 64)] * 2
    with pytest.raises(UserError, match="the state has shapes"):
        policy.compute_actions(sample(VECTOR, 2), policy.get_initial_state(), prev_actions=[0, 0])
    with pytest.raises(UserError, match="pass prev_actions"):
        policy.compute_actions(sample(VECTOR, 2), policy.get_initial_state(2))


@pytest.mark.parametrize(("model", "loss"), [("lstm", "a2c"), ("gru", "a3c"), ("mlp", "a2c")])
def test_only_memory_solves_a_memory_task(train, model, loss):
    options = "env.id=toys:Cue-v0", "total_steps=12000", "eval.episodes=100", "rollout_length=8"
    score = result_of(train(f"model={model}", f"loss={loss}", *options))["eval_return_mean"]
    assert score < 0.7 if model == "mlp" else score == 1
