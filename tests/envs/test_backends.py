import time

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from helpers import RAW, collect, configure, result_of
from tensor_toys import TensorCounter

import torchpolicy
from torchpolicy import UserError
from torchpolicy.envs.source import EnvSource

WRAPPED = "env.wrappers=[gymnasium.wrappers.FlattenObservation]"


def opened(*overrides, env=None, count=2):
    return EnvSource(configure(*overrides).env, env).open_for_training(count, int)


@pytest.mark.parametrize(
    ("overrides", "count", "backend"),
    [
        ("env.id=CartPole-v1", 64, "tensor"),
        ("env.id=CartPole-v1", 8, "sync"),
        ("env.id=Acrobot-v1", 8, "tensor"),
        ("env.id=Pendulum-v1 +env.kwargs.g=2", 64, "tensor"),
        ("env.id=Pendulum-v1 env.backend=sync", 64, "sync"),
        ("env.id=Pendulum-v1 +env.kwargs.render_mode=rgb_array", 64, "sync"),
        (f"env.id=CartPole-v1 {WRAPPED}", 64, "sync"),
        ("env.id=tensor_toys:Twinned-v0", 64, "tensor"),
        ("env.id=tensor_toys:Twinned-v0 env.log_info=[t]", 64, "sync"),
        ("env.id=tensor_toys:NotTwinned-v0", 64, "sync"),
        ("env.id=tensor_toys:TensorCounter-v0", 1, "tensor"),
    ],
)
def test_auto_takes_a_twin_only_with_the_same_dynamics(overrides, count, backend):
    assert opened(*overrides.split(), count=count).backend == backend


def test_an_env_from_python_is_never_replaced():
    assert opened(env=lambda: gym.make("CartPole-v1"), count=64).backend == "sync"


@pytest.mark.parametrize(
    ("overrides", "env", "message"),
    [
        ("env.backend=tensor env.id=FrozenLake-v1", None, "has no tensor version"),
        (f"env.backend=tensor {WRAPPED}", None, "has no tensor version"),
        ("env.backend=sync", TensorCounter, "is a tensor env"),
        (WRAPPED, TensorCounter, "takes no env.wrappers"),
        ("env.backend=envpool env.id=toys:Counter-v0", None, "envpool has no Counter-v0"),
        ("env.backend=envpool +env.kwargs.sutton_barto_reward=true", None, "has no setting"),
        (f"env.backend=envpool {WRAPPED}", None, "take no env.wrappers"),
        ("env.backend=envpool env.id=ALE/Pong-v5", None, "Use env=atari"),
        ("env.backend=envpool env=atari +env.kwargs.max_episode_steps=9", None, "counts Atari's"),
        ("env.backend=tensor env.log_info=[t]", None, "gives no info"),
        ("env.id=tensor_toys:ByFunction-v0", None, "register the class itself"),
        ("env.backend=envpool", lambda: gym.make("CartPole-v1"), "needs an env.id"),
    ],
)
def test_a_backend_that_cannot_work_is_refused(overrides, env, message):
    with pytest.raises(UserError, match=message):
        opened(*overrides.split(), env=env)


def test_no_row_from_envpool_crosses_an_episode_boundary():
    options = "env.backend=envpool", "env.id=MountainCar-v0", "+env.kwargs.max_episode_steps=3"
    _, algorithm, tally = collect(*options, "env.num_envs=2", "rollout_length=9")
    assert tally.rows["episode/return", "episode/length"] == [(-3, 3)] * 6
    speeds = algorithm.rollout.batch["obs"].view(3, 3, 2, 2)[..., 1]
    assert (speeds != 0).tolist() == [[[False] * 2, [True] * 2, [True] * 2]] * 3


@pytest.mark.parametrize("backend", ["tensor", "envpool"])
def test_a_limit_of_minus_one_is_none(backend):
    env = opened(f"env.backend={backend}", "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=-1")
    assert not any(env.step([np.zeros((2, 1), np.float32)]) for _ in range(201))


def test_a_resume_may_leave_the_twin(train, capsys):
    run = train("loss=a2c", "env.id=tensor_toys:Twinned-v0")
    torchpolicy.train([f"resume={run}", "total_steps=300", "env.log_info=[t]"])
    assert result_of(run)["backend"] == "sync" and "not exact" in capsys.readouterr().out


def test_envpool_is_seeded_by_row():
    first, second = (opened("env.backend=envpool", count=3) for _ in range(2))
    assert np.array_equal(first.frame["obs"], second.frame["obs"])
    second.reset([2, 1, 7])
    same_rows = (first.frame["obs"][::-1] == second.frame["obs"]).all(1)
    assert same_rows.tolist() == [True, True, False]


def test_envpools_atari_is_the_one_of_env_atari():
    env = opened("env=atari", "env.backend=envpool", count=1)
    config = env._pool.config
    assert (config["repeat_action_probability"], config["use_fire_reset"]) == (0.25, False)
    env.step([np.zeros(1, int)])
    assert env.frame["obs"].shape == (1, 4, 84, 84) and env.frame["obs"].any()


@pytest.mark.parametrize("backend", ["tensor", "envpool"])
def test_evaluation_stays_on_gymnasium(train, backend, capsys):
    runs = [
        train("loss=a2c", "optimizer.lr=0", f"env.backend={x}", *RAW) for x in (backend, "sync")
    ]
    ours, theirs = map(result_of, runs)
    assert (ours["backend"], theirs["backend"]) == (backend, "sync")
    assert ours["eval_return_mean"] == theirs["eval_return_mean"]
    torchpolicy.train([f"resume={runs[0]}", "total_steps=300"])
    assert ("not exact" in capsys.readouterr().out) == (backend == "envpool")


def test_mujocos_profiler_is_off_unless_the_user_has_set_a_clock():
    def step():
        envs = opened("env.id=Hopper-v5", count=1)
        envs.step([np.ones((1, 3), np.float32)])
        return envs.frame["obs"].tolist(), envs.envs[0].unwrapped.data.timer[0].duration

    obs, seconds = step()
    mujoco.set_mjcb_time(time.perf_counter)
    try:
        same_obs, users_seconds = step()
    finally:
        mujoco.set_mjcb_time(None)
    assert obs == same_obs and seconds == 0 < users_seconds
