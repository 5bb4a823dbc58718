"""Against Stable-Baselines3, on the same weights, batch and noise."""

from unittest import mock

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from helpers import RAW, VECTOR, make_policy
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import distributions
from toys import Strict

from torchpolicy.spaces.distributions import SquashedGaussian

ROWS, PUSH = 32, spaces.Box(-1, 1, (2,))
PLAIN = *RAW, "model.hidden=[8,8]", "model.layer_norm=false", "loss.gamma=0.9", "compile=false"


def batch_for(action_space):
    rng = np.random.default_rng(0)
    action_space.seed(0)
    obs, following = rng.uniform(-1, 1, (2, ROWS, 3)).astype(np.float32)
    actions = np.array([action_space.sample() for _ in range(ROWS)])
    outcomes = {"rewards": 3 * rng.normal(size=ROWS), "terminated": rng.random(ROWS) < 0.3}
    return {"obs": obs, "actions": actions, "next_obs": following, **outcomes}


def trained_once(peer, batch):
    """Its log. With a learning rate of 0, all its losses are at the same weights."""
    columns = batch["actions"].reshape(ROWS, -1), batch["next_obs"]
    outcomes = (batch[name][:, None].astype(np.float32) for name in ("terminated", "rewards"))
    samples = ReplayBufferSamples(*map(torch.tensor, (batch["obs"], *columns, *outcomes)))
    peer.replay_buffer.sample = lambda *args, **kwargs: samples
    peer.set_logger(Logger(None, []))
    peer.train(1, ROWS)
    return peer.logger.name_to_value


@torch.no_grad()
def copy(ours, theirs):
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        own.copy_(other)


def test_dqns_loss_and_gradient_are_sb3s():
    options = {"learning_rate": 0, "gamma": 0.9, "max_grad_norm": 1e9, "buffer_size": 1, "seed": 0}
    env = Strict(VECTOR, spaces.Discrete(3))
    peer = sb3.DQN("MlpPolicy", env, policy_kwargs={"net_arch": [8, 8]}, device="cpu", **options)
    for parameter in peer.q_net_target.parameters():
        parameter.data.add_(torch.randn_like(parameter))
    policy = make_policy("loss=dqn", *PLAIN, "model.dueling=false", "loss.double=false")
    copy(policy.model, peer.q_net)
    copy(policy.targets["model"], peer.q_net_target)
    gradients, ours = policy.compute_gradients(batch := batch_for(env.action_space))
    assert policy.compute_gradients(batch | {"rewards": batch["rewards"][:, None]})[1] == ours
    assert ours["loss/total"] == pytest.approx(trained_once(peer, batch)["train/loss"], rel=1e-5)
    for own, other in zip(gradients, peer.q_net.parameters(), strict=True):
        np.testing.assert_allclose(own, other.grad, atol=1e-6)


def test_double_dqn_values_the_newest_weights_legal_choice_by_the_target():
    sizes = "model.hidden=[]", "model.dueling=false", "loss.huber=100"
    policy = make_policy("loss=dqn", *PLAIN, *sizes, masked=True)
    for model, biases in ((policy.model, [1, 9, 2]), (policy.targets["model"], [30, 40, 10])):
        model.actor[0].weight.data.zero_()
        model.actor[0].bias.data.copy_(torch.tensor(biases))
    step = {
        "obs": np.zeros((1, 3)),
        "next_obs": np.zeros((1, 3)),
        "actions": [0],
        "rewards": [[1.0]],
    }
    step |= {"terminated": [False], "action_mask": [[1, 1, 1]], "next_action_mask": [[1, 0, 1]]}
    loss = policy.compute_gradients(step | {"n_steps": [2]})[1]["loss/total"]
    assert loss == pytest.approx((1 + 0.9**2 * 10 - 1) ** 2 / 2)
    assert policy.compute_actions(np.zeros((1, 3)), action_mask=[[1, 0, 1]])[2]["value"] == 2


def test_sacs_three_losses_and_its_critics_gradient_are_sb3s():
    options = {"learning_rate": 0, "gamma": 0.9, "ent_coef": "auto_0.5", "buffer_size": 1}
    nets = {"policy_kwargs": {"net_arch": [8, 8]}, "device": "cpu", "seed": 0}
    peer = sb3.SAC("MlpPolicy", Strict(VECTOR, PUSH), **nets, **options)
    same = "model.critic_hidden=[8,8]", "model.critic_layer_norm=false", "loss.action_cost=0"
    same += "model.init_temperature=0.5", f"loss.target_std={np.exp(-1 - 1.4189385)}"
    policy = make_policy("loss=sac", *PLAIN, *same, action=PUSH)
    with torch.no_grad():
        copy(policy.model.actor[:-1], peer.actor.latent_pi)
        last = policy.model.actor[-1]
        last.weight.copy_(torch.cat([peer.actor.mu.weight, torch.zeros(2, 8)]))
        last.bias.copy_(torch.cat([peer.actor.mu.bias, torch.zeros(2)]))
        peer.actor.log_std.weight.zero_(), peer.actor.log_std.bias.fill_(-1.5)
        for parameter in peer.critic_target.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        pairs = (policy.model.critic, peer.critic), (policy.targets["critic"], peer.critic_target)
        for ours, theirs in pairs:
            for member, net in enumerate(theirs.q_networks):
                for index, layer in enumerate(net[::2]):
                    ours.members.weights[index][member] = layer.weight.T
                    ours.members.biases[index][member] = layer.bias
    noise = torch.tensor(policy.objective.inputs_at(0, 0, ROWS)["resample.noise"])
    gradients, ours = policy.compute_gradients(batch := batch_for(PUSH))
    with mock.patch("torch.distributions.normal._standard_normal") as draw:
        draw.side_effect = [noise, noise.flip(0)]
        theirs = trained_once(peer, batch)
    assert ours["loss/value"] == pytest.approx(theirs["train/critic_loss"], rel=1e-4)
    assert ours["loss/policy"] == pytest.approx(theirs["train/actor_loss"], rel=1e-4)
    rest = ours["loss/total"] - ours["loss/value"] - ours["loss/policy"]
    assert rest == pytest.approx(theirs["train/ent_coef_loss"], rel=1e-3)
    named = dict(zip(policy.updater.parameters, gradients, strict=True))
    np.testing.assert_allclose(
        named["actor.0.weight"], peer.actor.latent_pi[0].weight.grad, atol=1e-5
    )
    np.testing.assert_allclose(named["temperature.log"], peer.log_ent_coef.grad[0], rtol=1e-4)


@pytest.mark.parametrize(("size", "gain"), [(3, 1), (100, 5), (1000, 8)])
def test_a_critic_scales_the_action_up_among_many_inputs(size, gain):
    policy = make_policy(
        "loss=sac", "model.critic_hidden=[]", obs=spaces.Box(0, 1, (size,)), action=PUSH
    )
    critic, none = policy.model.critic, torch.zeros(1, size)
    change = critic.values(none, torch.ones(1, 2)) - critic.values(none, torch.zeros(1, 2))
    assert torch.allclose(change, gain * critic.members.weights[0][:, size:].sum(1), atol=1e-6)


@given(st.lists(st.floats(-4, 4, width=32), min_size=6, max_size=6))
def test_the_squashed_log_probability_is_torchs(numbers):
    distribution, values = SquashedGaussian(PUSH), torch.tensor([numbers], dtype=torch.float64)
    outputs, noise = values[:, :4], values[:, 4:]
    gaussian = distributions.Normal(outputs[:, :2], distribution.log_std(outputs).exp())
    tanh = distributions.TanhTransform(cache_size=1)
    sample = distribution.sample(outputs, noise)
    expected = distributions.TransformedDistribution(gaussian, tanh).log_prob(tanh(sample)).sum(1)
    assert distribution.log_prob(outputs, sample) == pytest.approx(expected.item())
