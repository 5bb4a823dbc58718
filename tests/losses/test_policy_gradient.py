import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from helpers import RAW, make_policy
from stable_baselines3.common.logger import Logger
from toys import Strict

from torchpolicy.losses import Output, ppo


def test_ppo_clips_only_where_that_is_pessimistic():
    logp = torch.tensor([2.0, 2.0, 0.5, 0.5]).log().requires_grad_()
    zeros = torch.zeros(4)
    batch = {"logp": zeros, "returns": zeros, "advantages": torch.tensor([1.0, -1, 1, -1])}
    numbers = {"clip": 0.2, "value_coeff": 0.0, "entropy_coeff": 0.0}
    coefficients = {name: torch.tensor(value) for name, value in numbers.items()}
    output = Output(logp, zeros, zeros, zeros)
    total, statistics = ppo(output, batch, **coefficients, normalize_advantages=False)
    assert total.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)
    assert torch.autograd.grad(total, logp)[0].tolist() == pytest.approx([0, 0.5, -0.125, 0])
    assert statistics["policy/clip_fraction"] == 1


def our_name(theirs):
    if theirs == "log_std":
        return "action_distribution.parts.0.log_std"
    for old, new in {
        "mlp_extractor.policy_net": "actor",
        "mlp_extractor.value_net": "critic",
        "action_net": "actor.4",
        "value_net": "critic.4",
    }.items():
        if theirs.startswith(old):
            return theirs.replace(old, new)


@pytest.mark.parametrize("loss", ["a2c", "ppo"])
@pytest.mark.parametrize(
    "action", [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 4])]
)
def test_losses_and_gradients_agree_with_sb3(loss, action):
    env: gym.Env = Strict(action_space=action, reward=lambda action: float(np.sum(action)))
    options = {"n_steps": 64, "ent_coef": 0.01, "max_grad_norm": 1e9, "learning_rate": 0, "seed": 0}
    if loss == "ppo":
        peer = sb3.PPO("MlpPolicy", env, n_epochs=1, **options)
    else:
        peer = sb3.A2C("MlpPolicy", env, **options)
    peer.set_logger(Logger(None, []))
    peer.learn(64)
    with torch.no_grad():  # away from the weights that collected, so that PPO clips
        for parameter in peer.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    peer.train()

    overrides = f"loss={loss}", "loss.entropy_coeff=0.01", "loss.value_coeff=0.5", *RAW
    overrides += (f"loss.normalize_advantages={loss == 'ppo'}", "model.activation=tanh")
    policy = make_policy(*overrides, obs=env.observation_space, action=action)
    theirs = {our_name(name): p for name, p in peer.policy.named_parameters()}
    policy.model.load_state_dict(theirs)
    data = peer.rollout_buffer
    batch = {"obs": data.observations, "actions": data.actions.reshape(64, *action.shape)}
    batch |= {"advantages": data.advantages, "returns": data.returns, "logp": data.log_probs}
    gradients, statistics = policy.compute_gradients(batch)

    logged = peer.logger.name_to_value
    policy_loss = logged["train/policy_gradient_loss" if loss == "ppo" else "train/policy_loss"]
    assert statistics["loss/policy"] == pytest.approx(policy_loss, abs=1e-5)
    assert statistics["loss/value"] == pytest.approx(logged["train/value_loss"], rel=1e-5)
    assert statistics["loss/entropy"] == pytest.approx(-logged["train/entropy_loss"], rel=1e-5)
    if loss == "ppo":
        assert statistics["policy/kl"] == pytest.approx(logged["train/approx_kl"], abs=1e-5)
        assert statistics["policy/clip_fraction"] == logged["train/clip_fraction"] > 0
    for name, gradient in zip(policy.model.variables(as_dict=True), gradients, strict=True):
        np.testing.assert_allclose(gradient, theirs[name].grad, atol=1e-5, rtol=1e-4)
