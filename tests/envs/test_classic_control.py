import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import configure

from torchpolicy.envs.classic_control import TENSOR_VERSIONS
from torchpolicy.envs.source import EnvSource

CASES = [
    ("CartPole-v1", {}),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3.7}),
    ("Acrobot-v1", {}),
    ("MountainCar-v0", {}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.02}),
]
# States from all over each task, so that walls, limits and goals are met.
REACH = {"CartPole": [2.5, 3, 0.25, 3], "Pendulum": [np.pi, 8], "Acrobot": [np.pi, np.pi, 9, 18]}


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_one_step_from_any_state_is_gymnasiums(name, kwargs):
    original = gym.make(name, **kwargs).unwrapped
    twin, rng = TENSOR_VERSIONS[type(original)](**kwargs), np.random.default_rng(0)
    reach = np.array(REACH.get(name.partition("-")[0], []))
    low, high = (-reach, reach) if reach.size else ([-1.2, -0.07], [0.6, 0.07])
    states = rng.uniform(low, high, (2000, len(low)))
    original.action_space.seed(0)
    actions, expected = np.array([original.action_space.sample() for _ in states]), []
    for state, action in zip(states, actions, strict=True):
        original.reset()
        original.state = state.copy()
        expected.append(original.step(action)[:3])
    following, *rest = twin.step(torch.tensor(states), torch.tensor(actions), None)
    for ours, theirs in zip(
        (twin.observe(following), *rest), zip(*expected, strict=True), strict=True
    ):
        np.testing.assert_allclose(ours.double(), np.array(theirs, float), atol=1e-5, rtol=1e-6)
    assert rest[1].any() == (name != "Pendulum-v1")


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_whole_episodes_are_gymnasiums(name, kwargs):
    arguments = [f"+env.kwargs.{k}={x}" for k, x in (kwargs | {"max_episode_steps": 25}).items()]
    config = configure(f"env.id={name}", "env.backend=tensor", *arguments).env
    source, seeds = EnvSource(config), list(range(6))
    ours, theirs = source.open_for_training(6, int), source.open(6, int)
    assert (ours.backend, theirs.backend, ours.spaces) == ("tensor", "sync", theirs.spaces)
    ours.reset(seeds)
    space, playing = gym.vector.utils.batch_space(ours.spaces.action, 6), np.ones(6, bool)
    space.seed(0)
    while playing.any():
        np.testing.assert_allclose(*(x.frame["obs"][playing] for x in (ours, theirs)), atol=1e-4)
        actions = [space.sample()]
        ended = [{e.row: e for e in env.step(actions) if playing[e.row]} for env in (ours, theirs)]
        assert ended[0].keys() == ended[1].keys()
        for row, episode in ended[0].items():
            assert episode[:3] == pytest.approx(ended[1][row][:3], abs=1e-3)
            assert ours.terminated[row] == theirs.terminated[row]
            assert ours.final["obs"][row] == pytest.approx(theirs.final["obs"][row], abs=1e-4)
            playing[row] = False
