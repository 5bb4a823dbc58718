"""What a loss can ask for, and what a post-processing step can change."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import RAW, collect, make_batch, make_policy, scalars
from tensor_toys import TensorCounter
from toys import Counter

from torchpolicy import UserError, losses

ONE_ENV = "env.num_envs=1", "rollout_length=6", *RAW
OUTCOMES, INFO = "loss._target_=toys.reads_outcomes", "loss._target_=toys.reads_info"


def vector(mode):
    return lambda: gym.vector.SyncVectorEnv([Counter], autoreset_mode=mode)


ENVS = {
    "sync": (Counter, "auto"),
    "async": (Counter, "async"),
    "next-step": (vector(gym.vector.AutoresetMode.NEXT_STEP), "auto"),
    "same-step": (vector(gym.vector.AutoresetMode.SAME_STEP), "auto"),
    "tensor": (TensorCounter, "auto"),
}


def batch_of(*overrides, env=Counter):
    batch = collect(*ONE_ENV, *overrides, env=env)[1].rollout.batch
    return {name: column.flatten().tolist() for name, column in batch.items()}


@pytest.mark.parametrize("kind", ENVS)
def test_the_next_observation_is_the_episodes_own(kind):
    env, backend = ENVS[kind]
    batch = batch_of(OUTCOMES, f"env.backend={backend}", env=env)
    assert (batch["obs"], batch["next_obs"]) == ([0, 1, 2] * 2, [1, 2, 3] * 2)
    assert (batch["terminated"], batch["truncated"]) == ([0, 0, 1] * 2, [0] * 6)
    assert (batch["rewards"], batch["action"]) == ([1] * 6, batch["sample"])


@pytest.mark.parametrize("kind", ["sync", "async", "next-step", "same-step"])
def test_info_is_that_of_the_step(kind):
    env, backend = ENVS[kind]
    assert batch_of(INFO, f"env.backend={backend}", env=env)["info.t"] == [1, 2, 3] * 2


def test_what_cannot_be_had_is_named(train):
    with pytest.raises(UserError, match=r"info\['t'\] is needed"):
        batch_of(INFO, env=TensorCounter)
    with pytest.raises(UserError, match=r"CartPole-v1.*info.*t"):
        train("loss=ppo", INFO)
    with pytest.raises(UserError, match=r"reward is not a column.\n.*rewards"):
        losses.needs("reward")
    assert "next_obs" not in batch_of()


def test_a_dataset_and_a_callers_batch_give_the_same_columns(train, save):
    obs = np.tile(np.arange(3.0), 4)[:, None]
    ends = obs[:, 0] == 2
    data = save(obs=obs, next_obs=obs + 1, acts=ends, rewards=ends * 6.0, terminals=ends)
    logged = scalars(train("loss=bc", data, OUTCOMES, "data.validation_ratio=0"))
    assert (logged["next"][0][1], logged["r"][0][1]) == (2, 2)
    policy = make_policy(OUTCOMES)
    batch = make_batch(policy, 4) | {"next_obs": np.full((4, 3), 0.5), "rewards": np.full(4, 2.0)}
    statistics = policy.learn_on_batch(batch)
    assert (statistics["next"], statistics["r"]) == (0.5, 2)


@pytest.mark.parametrize("env", [Counter, TensorCounter])
def test_changed_rewards_reach_gae_but_not_the_logs(env):
    step = "+postprocess._target_=toys.scaled_rewards", "+postprocess.factor=[[0,4],[10,8]]"
    options = *ONE_ENV, *step, "loss.gamma=0.5", "loss.gae_lambda=1"
    _, algorithm, _ = collect(*options, env=env)
    assert algorithm.rollout.batch["returns"].tolist() == pytest.approx([7, 6, 4] * 2)
    assert algorithm.rollout.batch["own"].flatten().tolist() == [1, 2, 3] * 2
    assert {"episode/return": 3, "f": 4}.items() <= algorithm.statistics().items()
    algorithm.rollout.collect(timestep=10)
    assert algorithm.rollout.batch["returns"].tolist() == pytest.approx([14, 12, 8] * 2)


@pytest.mark.parametrize("terminates", [True, False])
def test_gae_can_be_replaced(terminates):
    env = partial(Counter, terminates=terminates, truncates=not terminates)
    critic = "model._target_=toys.ValueIsObservation"
    own = batch_of(critic, "+postprocess._target_=toys.one_step_advantages", env=env)
    expected = batch_of(critic, "loss.gae_lambda=0", env=env)
    for name in ("advantages", "returns"):
        assert own[name] == pytest.approx(expected[name], abs=1e-6)


def test_a_misshapen_column_is_refused():
    with pytest.raises(UserError, match=r"postprocess returned .*\[6, 1, 1\].* as rewards"):
        batch_of("+postprocess._target_=toys.misshapen")


@pytest.mark.parametrize("name", ["reward", "values", "terminated", "gamma", "logp", "keep"])
def test_a_column_that_would_have_no_effect_is_refused(monkeypatch, name):
    monkeypatch.setattr("toys.misshapen", lambda output, batch: {name: batch["rewards"]})
    with pytest.raises(UserError, match=f"postprocess cannot return {name}"):
        batch_of("+postprocess._target_=toys.misshapen")


def test_a_loss_sees_the_action_that_the_env_got(monkeypatch):
    @losses.needs("action")
    def loss(output, batch, **_):
        error = (2 * output.action - batch["action"]).abs().max()
        return output.value.mean(), {"error": error, "drawn": batch["sample"].abs().max()}

    monkeypatch.setattr("toys.mine", loss, raising=False)
    algorithm = collect("env.id=Pendulum-v1", "loss._target_=toys.mine")[1]
    _, error, drawn = algorithm.minibatches._learner.gradient(0).statistics
    assert error < 1e-6 and drawn > 1
