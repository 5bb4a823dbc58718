"""Steps an env's tensor version beside the env itself, before one trains in place of the other."""

import copy
from typing import Any

import gymnasium
import numpy as np
import torch

from torchpolicy.envs.classic_control import Classic
from torchpolicy.envs.tensor_env import TensorEnv

STEPS = 256


def differ(original: gymnasium.Env, version: TensorEnv) -> bool:
    """False also where they cannot be compared, since the env's state cannot be told."""
    rng = np.random.default_rng(0)
    if not isinstance(version, Classic) and not _observation_is_state(version, rng):
        return False
    space, steps, ended = copy.deepcopy(original.action_space), [], False
    space.seed(0)
    obs, _ = original.reset(seed=0)
    for _ in range(STEPS):
        if ended or isinstance(version, Classic):
            obs, _ = original.reset()
        state = np.array(obs)
        if isinstance(version, Classic):  # from all over, since random actions never get far
            inner: Any = original.unwrapped
            low, high = np.array(version.first_states)
            if ((inner.state < low - 1e-6) | (inner.state > high + 1e-6)).any():
                return True
            inner.state = (state := rng.uniform(*version.all_states)).copy()
        action = space.sample()
        obs, reward, terminated, truncated, _ = original.step(copy.copy(action))
        steps.append((state, action, np.array(obs), float(reward), bool(terminated)))
        ended = terminated or truncated
    states, actions, *expected = map(np.array, zip(*steps, strict=True))
    if not isinstance(version, Classic) and states.dtype.kind == "f":
        states = states.astype(version.float_type or states.dtype)
    with torch.no_grad():
        state, *outcome = version.step(torch.tensor(states), torch.tensor(actions), None)
    actual = (x.numpy(force=True).astype(float) for x in (version.observe(state), *outcome))
    return not all(
        np.allclose(ours.ravel(), theirs.ravel(), rtol=1e-4, atol=1e-6 * np.abs(ours).max())
        for ours, theirs in zip(actual, expected, strict=True)
    )


def _observation_is_state(version: TensorEnv, rng: np.random.Generator) -> bool:
    plain = all(
        getattr(type(version), name) is getattr(TensorEnv, name)
        for name in ("observe", "noise", "action_masks")
    )
    observations, flat_actions = version.observation_space, version.action_space.shape is not None
    return plain and flat_actions and np.shape(version.reset(rng, 2))[1:] == observations.shape
