import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import make_policy, result_of
from torch import distributions
from toys import Strict

import torchpolicy
from torchpolicy import UserError
from torchpolicy.spaces.distributions import GaussianMixture


def test_it_is_torchs_mixture_of_gaussians():
    torch.manual_seed(0)
    ours, outputs = GaussianMixture(spaces.Box(-1, 1, (2,)), 3), torch.randn(1, 9)
    ours.log_std.data.uniform_(-2, 0)
    means = outputs[:, :6].view(1, 3, 2) + ours.offsets
    each = distributions.Independent(distributions.Normal(means, ours.log_std.exp()), 1)
    theirs = distributions.MixtureSameFamily(distributions.Categorical(logits=outputs[:, 6:]), each)
    noise = torch.tensor(ours.noise(np.random.default_rng(0), (20_000,)), dtype=torch.float32)
    samples = ours.sample(many := outputs.expand(20_000, 9), noise)
    torch.testing.assert_close(ours.log_prob(many, samples), theirs.log_prob(samples))
    torch.testing.assert_close(samples.mean(0), theirs.mean[0], atol=0.03, rtol=0)
    torch.testing.assert_close(samples.var(0), theirs.variance[0], atol=0, rtol=0.05)
    assert ours.mode(outputs).equal(means[:, outputs[0, 6:].argmax()])
    ours.offsets.data *= 100  # so that they do not overlap
    sampled = -ours.log_prob(many, ours.sample(many, noise)).mean()
    assert ours.entropy(outputs).item() == pytest.approx(sampled.item(), abs=0.03)


def test_demonstrations_that_disagree_are_not_averaged(train, save, tmp_path):
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (2000, 3)).astype(np.float32)
    options = "loss=bc", save(obs=obs, acts=rng.choice([-1.0, 1.0], 2000)), "epochs=30"
    plain, mixed = train(*options, "data.actions=continuous"), train(*options, "model.components=2")
    assert abs(torchpolicy.load(plain).compute_actions(obs)[0]).mean() < 0.2
    actions = torchpolicy.load(mixed).compute_actions(obs)[0]
    assert abs(actions).min() > 0.9

    file = torchpolicy.load(mixed).export_model(tmp_path / "policy.onnx")
    exported = onnxruntime.InferenceSession(file).run(["action"], {"obs": obs[:50]})[0]
    np.testing.assert_allclose(exported, actions[:50], atol=1e-5)

    # Into wider bounds than those that were guessed.
    tuning = "loss=ppo", f"init_from={mixed}", "env.id=Pendulum-v1", "fine_tune.trial_episodes=0"
    still = torchpolicy.load(train(*tuning, "optimizer.lr=0", "epochs=1", "compile=false"))
    assert abs(still.compute_actions(obs)[0] - actions).max() < 0.05
    assert still.network.distribution.parts[0].log_std.exp().min().item() == pytest.approx(0.4)


def test_ppo_learns_with_a_mixture(train):
    push = spaces.Box(-1, 1, (1,))
    options = "loss=ppo", "model.components=3", "total_steps=6000", "rollout_length=32"
    run = train(*options, "optimizer.lr=3e-3", env=lambda: Strict(push, push, np.sum))
    assert torchpolicy.load(run).predict(np.zeros(1))[0] > 0.8
    assert result_of(run)["update_mode"] == "traced"


@pytest.mark.parametrize(
    ("loss", "action", "message"),
    [
        ("ppo", spaces.Discrete(2), "without continuous actions"),
        ("sac", spaces.Box(-1, 1, (1,)), "no effect on .*SquashedGaussian"),
    ],
)
def test_it_is_refused_where_it_cannot_work(loss, action, message):
    with pytest.raises(UserError, match=message):
        make_policy(f"loss={loss}", "model.components=2", action=action)
