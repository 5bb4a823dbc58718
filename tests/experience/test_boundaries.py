from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import RAW, collect
from toys import Counter

import torchpolicy
from torchpolicy import UserError


def backends(**kwargs):
    single = partial(Counter, **kwargs)
    yield pytest.param("sync", single, id="sync")
    yield pytest.param("async", single, id="async")
    for mode in AutoresetMode:
        for kind in (SyncVectorEnv, AsyncVectorEnv):
            vector = partial(kind, [single] * 2, autoreset_mode=mode)
            yield pytest.param("auto", vector, id=f"{kind.__name__}-{mode.name}")


@pytest.mark.parametrize(("backend", "env"), list(backends(terminates=False, truncates=True)))
def test_no_row_crosses_an_episode_boundary(backend, env):
    sizes = "env.num_envs=2", "rollout_length=9", "loss.gamma=0.9", "loss.gae_lambda=0"
    model = "model._target_=toys.ValueIsObservation", "env.log_info=[t]"
    _, algorithm, tally = collect(*sizes, *model, f"env.backend={backend}", *RAW, env=env)
    batch = algorithm.rollout.batch
    assert batch["obs"].view(9, 2).T.tolist() == [[0, 1, 2] * 3] * 2
    # The last target comes from the final observation, 3, and not from the reset one.
    np.testing.assert_allclose(batch["returns"].view(9, 2).T, [[1.9, 2.8, 3.7] * 3] * 2, 1e-6)
    assert tally.rows["episode/return", "episode/length"] == [(3, 3)] * 6
    assert tally.rows["episode/t",] == [(3,)] * 6


@pytest.mark.parametrize("compile", ["auto", "false"])
@pytest.mark.parametrize("truncates", [False, True])
def test_termination_ends_the_return_even_at_a_time_limit(compile, truncates):
    overrides = "env.num_envs=1", "rollout_length=6", "loss.gamma=0.5", "loss.gae_lambda=1"
    env = partial(Counter, truncates=truncates)
    policy, algorithm, _ = collect(*overrides, f"compile={compile}", env=env)
    assert algorithm.rollout.batch["returns"].tolist() == pytest.approx([1.75, 1.5, 1] * 2)
    normalizer = policy.network.normalizers["obs"]
    assert (normalizer.count, normalizer.mean) == (6, 1)


@pytest.mark.parametrize("loss", ["a2c", "ppo", "a3c"])
def test_the_value_looks_past_a_time_limit(train, loss):
    steps = {"ppo": 12_000}.get(loss, 40_000)
    options = "loss.gamma=0.9", "rollout_length=8", f"total_steps={steps}"
    policy = torchpolicy.load(train(f"loss={loss}", "env.id=toys:Const-v0", *options))
    assert policy.compute_actions(np.ones((1, 1)))[2]["value"] == pytest.approx([10], abs=0.2)


def test_a_vector_env_that_cannot_reset_in_time_is_refused(train):
    with pytest.raises(UserError, match="resets only on the next step"):
        train("loss=a2c", env=lambda: gym.make_vec("CartPole-v1", 2))
    with pytest.raises(UserError, match="NormalizeObservation wrapper"):
        wrap = gym.wrappers.vector.NormalizeObservation
        train("loss=a2c", env=lambda: wrap(SyncVectorEnv([Counter] * 2)))
