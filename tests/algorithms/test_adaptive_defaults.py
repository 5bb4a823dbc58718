import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import VECTOR, configure, make_batch, make_policy, prepared, same, scalars, weights
from hypothesis import given
from hypothesis import strategies as st

import torchpolicy
from torchpolicy.algorithms import policy_gradient
from torchpolicy.algorithms.kl_limit import next_rate_limit
from torchpolicy.spaces.actions import ActionDistribution
from torchpolicy.spaces.distributions import Gaussian
from torchpolicy.spaces.normalizer import Normalizer

SMALL = "loss=ppo", "rollout_length=16", "minibatch_size=32", "epochs=3", "log_every=128"
FULL_NAME = "torchpolicy.losses.policy_gradient.actor_critic"


class Frames(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((8, 8, 3), np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def merged(batches, forgetting):
    normalizer = Normalizer(1)
    for batch in batches:
        rows = torch.tensor(batch, dtype=torch.float64)
        normalizer.merge(normalizer.measure(rows), len(rows), forgetting)
    return normalizer


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=12), st.integers(0, 4))
def test_forgetting_weighs_the_nth_row_by_a_rising_power_of_n(values, power):
    shares = [math.prod(range(n, n + power)) for n in range(1, len(values) + 1)]
    mean = np.average(values, weights=shares)
    variance = np.average((np.array(values) - mean) ** 2, weights=shares)
    normalizer = merged([[value] for value in values], power)
    assert normalizer.mean.item() == pytest.approx(mean, abs=1e-9)
    assert normalizer.var.item() == pytest.approx(variance, abs=1e-6)


def test_a_wild_start_leaves_no_trace_in_the_scale_of_returns():
    batches, default = [[-1e6, 0]] * 10 + [[-1, 1]] * 90, configure("loss=ppo").settings.forgetting
    assert merged(batches, default.returns).scale.item() == pytest.approx(1, rel=0.1)
    assert merged(batches, 0).scale.item() < 1e-5


@pytest.mark.parametrize(
    ("share", "kl", "expected"),
    [(1, 0.02, 1), (1, 0.045, 2 / 3), (1, 9, 0.5), (0.4, 0.01, 0.5), (0.1, -1, 0.2), (0, 0, 0.01)],
)
def test_the_next_rate_follows_the_root_of_the_kl(share, kl, expected):
    assert next_rate_limit(share, kl, 0.02) == pytest.approx(expected)


def test_a_rate_that_is_far_too_high_is_held_to_the_kl(train):
    run = *SMALL, "total_steps=2560", "optimizer.lr=0.02", "schedule=constant"
    run += ("env.id=Pendulum-v1",)
    held, free = (scalars(train(*run, f"loss.max_kl={limit}")) for limit in (0.01, "null"))
    assert [value for _, value in free["schedule/lr"]] == pytest.approx([0.02] * 20)
    late = [np.median([value for _, value in x["policy/kl"][10:]]) for x in (held, free)]
    assert 0.003 < late[0] < 0.015 and late[1] > 0.03


@pytest.mark.parametrize("loss", ["loss=ppo epochs=1", "loss=a2c +loss.max_kl=0.025"])
def test_so_is_an_iteration_of_one_step(train, loss):
    options = "env.id=Pendulum-v1", "optimizer.lr=1", "schedule=constant", "total_steps=1"
    assert scalars(train(*loss.split(), *options))["schedule/lr"][0][1] == pytest.approx(0.5)


def unclipped(output, batch):
    return -(output.logp * batch["advantages"]).mean(), {}


def test_a_loss_that_reports_no_kl_is_held_to_it_too(train, monkeypatch):
    own = "loss._target_=toys.unclipped"
    monkeypatch.setattr("toys.unclipped", unclipped, raising=False)
    logged = scalars(train(*SMALL, own, "total_steps=384", "optimizer.lr=0.1", "schedule=constant"))
    assert logged["policy/kl"][0][1] > 0.025
    assert logged["schedule/lr"][0][1] == pytest.approx(0.05)


def test_a_held_rate_resumes_exactly(train):
    run = *SMALL, "optimizer.lr=0.1", "schedule=constant"
    whole, part = train(*run, "total_steps=768"), train(*run, "total_steps=384")
    policy = torchpolicy.load(part)
    assert policy.updater.rate_limit < 1
    assert policy.learn_on_batch(make_batch(policy, 4))["schedule/lr"] == 0.1  # it is the run's
    torchpolicy.train([f"resume={part}", "total_steps=768"])
    assert same(weights(whole), weights(part))


def test_a_finished_run_that_is_made_longer_regains_its_rate_by_degrees(train):
    run = train(*SMALL, "total_steps=1280")
    torchpolicy.train([f"resume={run}", "total_steps=2560", "optimizer.lr=1e-6"])
    rates = dict(scalars(run)["schedule/lr"])
    # Its last iteration had a tenth of the rate, and each that hardly moves the policy doubles it.
    assert rates[1408] == pytest.approx(0.1e-6 * 2 * 2)


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ("total_steps=1000", 32),
        ("total_steps=50000", 64),
        ("total_steps=100000", 128),
        ("total_steps=1e8", 256),
        ("total_steps=1000 env.num_envs=1", 256),
        ("total_steps=1000 model=lstm model.sequence_length=20", 40),
        ("total_steps=1000 rollout_length=7", 7),
    ],
)
def test_ppos_rollouts_follow_the_length_of_the_run(overrides, length):
    assert configure("loss=ppo", *overrides.split()).settings.rollout_length == length


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("loss=a3c", (0.995, False, 0)),
        ("loss=a2c env.id=Pendulum-v1", (0.99, True, 0)),
        (
            "loss=a2c env.id=Pendulum-v1 loss.gamma=0.9 loss.normalize_advantages=false",
            (0.9, False, 0),
        ),
        ("loss=ppo env.id=Hopper-v5", (0.99, True, -0.2)),
        ("loss=ppo env.id=HalfCheetah-v5", (0.99, True, -0.9)),
        ("loss=ppo env.id=HalfCheetah-v5 model.init_log_std=0", (0.99, True, 0)),
    ],
)
def test_defaults_follow_the_actions_unless_they_are_given(overrides, expected):
    config = prepared(*overrides.split()).config
    loss = config.loss.options
    assert (loss["gamma"], loss["normalize_advantages"], config.model.init_log_std) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("loss=a2c total_steps=199999", ("tanh", 0, None)),
        ("loss=a3c total_steps=200000", ("relu", 15, None)),
        ("loss=a2c total_steps=1000 model.activation=elu forgetting.returns=2", ("elu", 2, None)),
        ("loss=a3c env.id=Pendulum-v1", ("tanh", 15, 0.02)),
        ("loss=a2c env.id=Pendulum-v1 loss.bounds_coeff=0", ("tanh", 15, 0)),
        (f"loss=a2c env.id=Pendulum-v1 loss._target_={FULL_NAME}", ("tanh", 15, 0.02)),
        ("loss=ppo total_steps=1000", ("tanh", 15, None)),
    ],
)
def test_actor_critic_defaults_follow_the_length_of_the_run(overrides, expected):
    config = prepared(*overrides.split()).config
    found = config.model.activation, config.settings.forgetting.returns
    assert (*found, config.loss.options.get("bounds_coeff")) == expected


def test_discrete_actions_have_no_bounds_to_weigh():
    with pytest.raises(torchpolicy.UserError, match="bounds_coeff has no effect"):
        prepared("loss=a2c", "loss.bounds_coeff=5")


def with_the_usual_keys(output, batch, *, value_coeff, entropy_coeff, normalize_advantages):
    return unclipped(output, batch)


def test_a_loss_in_a_file_need_not_take_the_bounds_coefficient(train, tmp_path, monkeypatch):
    monkeypatch.setattr("toys.usual", with_the_usual_keys, raising=False)
    (tmp_path / "loss").mkdir()
    text = "# @package _global_\ndefaults: [a2c, _self_]\nloss:\n  _target_: toys.usual\n"
    (tmp_path / "loss/own.yaml").write_text(text)
    run = train("loss=own", "env.id=Pendulum-v1", config_dir=tmp_path)
    assert "loss/bounds" not in scalars(run) and "loss/total" in scalars(run)


def test_only_a_mean_beyond_a_real_bound_overshoots():
    low, high = np.float32([0, -np.inf, 0]), np.float32([10, np.inf, np.inf])
    space = spaces.Dict(move=spaces.Box(low, high), tool=spaces.Discrete(2))
    outputs = torch.tensor([[0.9, 50, 50, 9, 9], [3, -50, 0, 9, 9], [-1.5, 0, -2, 9, 9]])
    assert ActionDistribution(space, Gaussian).overshoot(outputs).tolist() == [0, 4, 4.25]
    assert ActionDistribution(space["tool"], Gaussian).overshoot(outputs[:, 3:]) is None


def test_a_mean_far_beyond_its_bound_is_drawn_back():
    def gradient(coefficient):
        policy = make_policy("loss=a2c", f"loss.bounds_coeff={coefficient}", action=VECTOR)
        policy.model.actor[-1].weight.detach().zero_()
        policy.model.actor[-1].bias.detach().copy_(torch.tensor([5, 0.5, -2]))
        batch = make_batch(policy, 4) | {"advantages": np.zeros(4)}
        names = policy.model.trainable_variables(as_dict=True)
        return dict(zip(names, policy.compute_gradients(batch)[0], strict=True))["actor.4.bias"]

    assert gradient(0.1).tolist() == pytest.approx([0.8, 0, -0.2])
    assert not gradient(0).any()


def test_images_and_a_trained_policy_get_a_cautious_rate(train, monkeypatch):
    def config_of(*overrides, env=None):
        return torchpolicy.load(train(*overrides, env=env)).config

    first = train("loss=ppo")
    assert torchpolicy.load(first).config.optimizer.lr == 2e-3
    assert config_of("loss=a2c", env=Frames).optimizer.lr == 1e-3
    pixels = config_of("loss=ppo", "epochs=1", "env.num_envs=10", env=Frames)
    assert (pixels.settings.rollout_length, pixels.loss.options["entropy_coeff"]) == (128, 0.01)
    monkeypatch.setattr(policy_gradient, "SHORT_RUN", 200)
    assert config_of("loss=a2c", env=Frames).optimizer.lr == 3e-4
    second = config_of("loss=a2c", f"init_from={first}")
    assert (second.optimizer.lr, second.model.activation) == (3e-4, "tanh")
    relu = train("loss=a2c", "env.id=Pendulum-v1", "model.activation=relu")
    assert config_of("experiment=ppo_pendulum", f"init_from={relu}").model.activation == "relu"
