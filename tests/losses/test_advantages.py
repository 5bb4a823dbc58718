import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer

from torchpolicy.losses import gae


def one_step(terminated, truncated):
    flags = torch.tensor([[terminated]]), torch.tensor([[truncated]])
    values, final = torch.tensor([[0.0], [50.0]]), torch.tensor([[100.0]])
    return gae(torch.ones(1, 1), values, final, *flags, 0.9, 0.95).item()


def test_what_follows_a_step():
    assert one_step(False, False) == pytest.approx(46)
    assert one_step(False, True) == pytest.approx(91)
    assert one_step(True, False) == 1


def test_termination_wins_over_truncation():
    assert one_step(True, True) == 1


@given(st.integers(1, 70), st.floats(0, 1), st.floats(0, 1), st.integers(0, 1000))
def test_agrees_with_sb3(length, gamma, gae_lambda, seed):
    rng = np.random.default_rng(seed)
    rewards, final = rng.normal(size=(2, length, 3)).astype(np.float32)
    values = rng.normal(size=(length + 1, 3)).astype(np.float32)
    terminated, truncated = rng.random((2, length, 3)) < 0.1
    done = terminated | truncated
    space = spaces.Discrete(2)
    buffer = RolloutBuffer(length, space, space, "cpu", gae_lambda, gamma, n_envs=3)
    buffer.rewards = rewards + gamma * final * (truncated & ~terminated)  # as SB3's collector does
    buffer.values, buffer.episode_starts[1:] = values[:-1], done[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(values[-1]), done[-1])

    arrays = map(torch.tensor, (rewards, values, final, terminated, truncated))
    np.testing.assert_allclose(gae(*arrays, gamma, gae_lambda), buffer.advantages, atol=1e-4)
