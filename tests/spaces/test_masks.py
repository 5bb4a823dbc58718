from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import VECTOR, make_batch, make_policy, sample, scalars
from toys import Masked

import torchpolicy
from torchpolicy import UserError


@pytest.mark.parametrize(
    ("source", "overrides"),
    [
        ("obs", ["loss=ppo", "model=lstm", "rollout_length=8"]),
        ("info", ["loss=a3c", "workers=1", "model=gru"]),
        ("method", ["loss=a2c"]),
        ("info", ["loss=a2c", "env.backend=async", "env.num_envs=2"]),
    ],
)
def test_masked_actions_are_never_chosen(train, source, overrides):
    env = "env.id=toys:Masked-v0", f"+env.kwargs.source={source}"
    run = train(*env, *overrides, "loss.entropy_coeff=0.1", "total_steps=1000")
    logged = scalars(run)
    assert all(0 < value < np.log(4) for _, value in logged["loss/entropy"])
    assert all(np.isfinite(value) for _, value in logged["grad/global_norm"])
    mask, x = np.eye(5, dtype=np.int8), np.zeros((5, 2))
    obs, extra = ({"x": x, "action_mask": mask}, None) if source == "obs" else (x, mask)
    actions, _, _ = torchpolicy.load(run).compute_actions(obs, explore=True, action_mask=extra)
    assert actions.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_masks_from_a_vector_env(train, source, mode):
    env = partial(SyncVectorEnv, [partial(Masked, source)] * 3, autoreset_mode=mode)
    assert torchpolicy.load(train("loss=a2c", env=env)).spaces.masked


def test_masks_can_be_ignored(train):
    with pytest.raises(AssertionError, match="masked action"):
        train("loss=a2c", "env.action_masks=false", env=partial(Masked, "obs"))


def test_masks_of_hybrid_actions_flat_or_nested():
    parts = {"a": spaces.MultiDiscrete([2, 3]), "b": VECTOR, "c": spaces.MultiBinary(1)}
    policy, obs = make_policy(action=spaces.Dict(parts)), sample(VECTOR, 20)
    pieces = [np.tile(flags, (20, 1)) for flags in ([0, 1], [0, 0, 1], [1, 0])]
    for mask in (np.hstack(pieces), {"a": tuple(pieces[:2]), "b": None, "c": pieces[2]}):
        actions, _, _ = policy.compute_actions(obs, explore=True, action_mask=mask)
        assert (actions["a"] == [1, 2]).all()
        assert not actions["c"].any()


def test_entropy_counts_only_legal_actions():
    policy = make_policy("loss.entropy_coeff=1")
    batch = make_batch(policy, 4) | {"actions": np.zeros(4), "action_mask": [[1, 0, 1]] * 4}
    gradients, statistics = policy.compute_gradients(batch)
    assert statistics["loss/entropy"] == pytest.approx(np.log(2), abs=1e-3)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_unusable_masks_are_refused(train):
    policy, obs = make_policy(masked=True), sample(VECTOR, 2)
    with pytest.raises(UserError, match="row 1 allows no action"):
        policy.compute_actions(obs, action_mask=[[1, 0, 0], [0, 0, 0]])
    with pytest.raises(UserError, match=r"has 2 entries, but Discrete\(3\) needs 3"):
        policy.compute_actions(obs, action_mask=np.ones((2, 2)))
    with pytest.warns(UserWarning, match="action_mask"):
        policy.compute_actions(obs)

    class Stuck(Masked):
        def step(self, action):
            obs, *_ = super().step(action)
            return obs, 0.0, False, False, {"action_mask": np.zeros(5)}

    with pytest.raises(UserError, match="no legal action"):
        train("loss=a2c", env=partial(Stuck, "info"))


def test_a_tuple_of_rows_is_not_read_as_nesting():
    rows = tuple(np.eye(3)[[1, 2, 0]])  # as from `envs.call("action_masks")`
    assert make_policy().compute_actions(sample(VECTOR, 3), action_mask=rows)[0].tolist() == [
        1,
        2,
        0,
    ]


def test_a_mask_that_is_missing_on_reset_is_refused(train):
    class Late(Masked):
        def reset(self, **kwargs):
            obs, _ = super().reset(**kwargs)
            self.mask[:] = 1
            return obs, {}

    with pytest.raises(UserError, match="only some of the time"):
        train("loss=a2c", env=partial(Late, "info"))
