import re

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import result_of
from toys import Const, Counter, Strict

import torchpolicy
from torchpolicy import UserError


@pytest.mark.parametrize(
    ("field", "overrides"),
    [
        ("observation", ["loss=ppo"]),
        ("reward", ["loss=a2c", "env.backend=async", "env.num_envs=2"]),
        ("observation", ["loss=a3c", "workers=1", "compile=false"]),
    ],
)
def test_nan_names_the_env_step_and_field(train, tmp_path, field, overrides):
    with pytest.raises(UserError, match=rf"Faulty-v0 \(env 0\).* NaN in its {field} at step 7\b"):
        train("env.id=toys:Faulty-v0", f"+env.kwargs.fault={field}", *overrides)
    weights = torchpolicy.load(tmp_path / "run0").get_weights()
    assert all(np.isfinite(array).all() for array in weights.values())
    assert result_of(tmp_path / "run0")["status"] == "failed"


@pytest.mark.parametrize("overrides", [["loss=a3c"], ["loss=a2c", "env.backend=async"]])
@pytest.mark.parametrize(("fault", "cause"), [("raise", "simulator broke"), ("kill", "SIGKILL")])
def test_a_failed_process_is_reported(train, tmp_path, overrides, fault, cause):
    env = "env.id=toys:Faulty-v0", f"+env.kwargs.fault={fault}", "+env.kwargs.at=200"
    with pytest.raises(UserError, match=cause):
        train(*env, *overrides, "env.num_envs=2", "total_steps=100000", "compile=false")
    for child in psutil.Process().children():  # the workers would be the fork server's children
        assert re.search("resource_tracker|forkserver", str(child.cmdline()))
        assert child.children() == []
    assert torchpolicy.load(tmp_path / "run0").compute_actions([[0]])[0].shape == (1,)
    if "loss=a3c" in overrides:
        assert result_of(tmp_path / "run0")["env_steps"] > 0


def test_an_observation_of_the_wrong_shape_is_refused(train):
    class Wide(Const):
        observation_space = spaces.Box(-1, 1, (4,))

    with pytest.raises(UserError, match=r"shape \(1,\), but its observation space says \(4,\)"):
        train("loss=a2c", env=Wide)


def test_a_discrete_observation_outside_its_space_is_refused(train):
    class Escaping(Counter):
        observation_space = spaces.Discrete(2)

        def observe(self):
            return self.t

    with pytest.raises(UserError, match=r"2 \(outside Discrete\(2\)\) in its observation"):
        train("loss=a2c", env=Escaping)


def test_sloppy_but_clear_values_are_accepted(train):
    class Sloppy(Counter):
        def step(self, action):
            obs, _, terminated, *rest = super().step(action)
            return [obs.tolist()], np.array([2], np.int8), np.array([terminated]), *rest

    assert result_of(train("loss=a2c", env=Sloppy))["eval_return_mean"] == 6


@pytest.mark.parametrize(
    ("kwargs", "wrapper"),
    [
        ({"observation_space": spaces.Text(5)}, "TransformObservation"),
        ({"observation_space": spaces.Dict(a=spaces.Text(5))}, "FilterObservation"),
        ({"action_space": spaces.Sequence(spaces.Discrete(2))}, "TransformAction"),
    ],
)
def test_other_spaces_are_refused_with_a_wrapper(train, tmp_path, kwargs, wrapper):
    with pytest.raises(UserError, match=wrapper):
        train("loss=a2c", env=lambda: Strict(**kwargs))
    assert not (tmp_path / "run0").exists()


def test_one_shared_env_is_refused(train):
    env = gym.make("CartPole-v1")
    with pytest.raises(UserError, match="same env twice"):
        train("loss=a2c", env=lambda: env)


def test_a_step_with_a_short_observation_is_not_broadcast(train):
    class Shrinking(Strict):
        def step(self, action):
            return [0.5], *super().step(action)[1:]

    with pytest.raises(UserError, match=r"shape \(1,\)"):
        train("loss=a2c", env=Shrinking)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=lstm", "model._target_=toys.Linear"], "no state_sizes"),
        (["optimizer._target_=torch.optim.LBFGS"], "Choose another"),
        (["model=cnn"], "needs an image"),
        (["+env.kwargs.colour=red"], r"env\.kwargs"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
    assert not (tmp_path / "run0").exists()
