from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import result_of, same, weights
from levels import Interrupt
from toys import Strict

import torchpolicy
from torchpolicy import UserError
from torchpolicy.losses import iql

SMALL = "loss=iql", "model.hidden=[32]", "model.critic_hidden=[32]", "minibatch_size=64"
STATES = np.eye(3, dtype=np.float32)


def test_the_loss_of_fixed_numbers():
    output = SimpleNamespace(
        obs=None,
        action=None,
        reward_scale=0.5,
        value=torch.tensor([1.0, 3.0]),
        logp=torch.tensor([-1.0, -2.0]),
        next=SimpleNamespace(value=torch.tensor([10.0, 10.0])),
        target=lambda *_: torch.tensor([[2.0, 5.0], [4.0, 2.0]]),  # advantages of 1 and -1
        model=SimpleNamespace(action_values=lambda *_: torch.tensor([[8.0, 2.0], [10.0, 0.0]])),
    )
    batch = {"rewards": torch.tensor([2.0, 4.0]), "terminated": torch.tensor([False, True])}
    given = {"gamma": 0.9, "expectile": 0.8, "beta": np.log(4), "max_weight": 3.0}
    statistics = iql(output, batch, **{k: torch.tensor(x) for k, x in given.items()})[1]
    assert statistics["loss/action_value"] == pytest.approx(2)  # against targets of 10 and 2
    assert statistics["loss/value"] == pytest.approx((0.8 + 0.2) / 2)
    assert statistics["loss/policy"] == pytest.approx((3 * 1 + 0.25 * 2) / 3.25)


def forks(continuous=False, scale=1.0):
    """The logs mostly go left at each of three forks, which ends the episode and pays a little.
    No episode goes right all the way, which pays 10: the pieces must be joined."""
    rng = np.random.default_rng(0)
    state, right = rng.integers(3, size=1500), rng.random(1500) < 0.35
    actions = np.where(right, 0.8, -0.8) + rng.normal(0, 0.05, 1500) if continuous else right
    return {
        "obs": STATES[state],
        "next_obs": STATES[np.minimum(state + right, 2)],
        "acts": actions,
        "rewards": scale * np.where(right, 10.0 * (state == 2), 1),
        "terminals": ~right | (state == 2),
    }


@pytest.mark.parametrize(("continuous", "scale"), [(False, 1e-3), (True, 1e4)])
def test_it_does_better_than_its_logs_at_any_scale_of_reward(train_offline, continuous, scale):
    run = train_offline(forks(continuous, scale), "epochs=40", "optimizer.lr=3e-3")
    actions, _, extra = torchpolicy.load(run).compute_actions(STATES)
    assert (actions > 0).all()
    # The last fork's value is the expectile 0.7 of 1 and 10, at chances of 0.65 and 0.35.
    assert extra["value"][2] / scale == pytest.approx(6.0, rel=0.1)
    assert result_of(run)["epochs"] == 40 and result_of(run)["update_mode"] == "traced"


@pytest.fixture
def train_offline(tmp_path, save):
    def train_offline(arrays, *overrides, name="offline", **options):
        where = f"hydra.run.dir={tmp_path}/{name}"
        return torchpolicy.train([*SMALL, save(**arrays), where, *overrides], **options)

    return train_offline


def test_a_resume_is_exact_and_refuses_other_data(train_offline, tmp_path, save):
    options = forks(), "epochs=3", "compile=false"
    with pytest.raises(KeyboardInterrupt):
        train_offline(*options, name="a", callbacks=[Interrupt(2000)])
    with pytest.raises(UserError, match="the dataset has changed"):
        torchpolicy.train([f"resume={tmp_path}/a", save(**forks(scale=2))])
    resumed = torchpolicy.train([f"resume={tmp_path}/a"])
    assert same(weights(resumed), weights(train_offline(*options)))


@pytest.mark.parametrize(("loss", "continuous"), [("ppo", 1), ("sac", 1), ("dqn", 0)])
def test_fine_tuning_starts_from_its_actions(train_offline, train, loss, continuous):
    def env():
        actions = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        return Strict(spaces.Box(0, 1, (3,)), actions)

    first = train_offline(forks(continuous), "epochs=2", "compile=false", env=env)
    options = f"loss={loss}", f"init_from={first}", "total_steps=30", "compile=false"
    tuned = train(*options, "optimizer.lr=0", "fine_tune.trial_episodes=0", env=env)
    before, after = (torchpolicy.load(run).compute_actions(STATES)[0] for run in (first, tuned))
    assert after == pytest.approx(before, abs=1e-5) and result_of(tuned)["updates"]


def test_it_goes_on_from_its_own_run_in_that_runs_env(train_offline):
    options = forks(True), "epochs=1", "compile=false", "eval.episodes=1"
    first = train_offline(*options, "env.id=Pendulum-v1")
    assert (
        result_of(train_offline(*options, f"init_from={first}", name="b"))["env"] == "Pendulum-v1"
    )


def test_it_can_start_from_a_clone(train_offline, train, save):
    clone = train("loss=bc", save(**forks(True)), "model.hidden=[32]", "compile=false")
    still = "epochs=1", "optimizer.lr=0", "compile=false"
    run = train_offline(forks(True), f"init_from={clone}", *still)
    before, after = (torchpolicy.load(x).compute_actions(STATES)[0] for x in (clone, run))
    assert after == pytest.approx(before, abs=0.02)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=lstm", "cannot train a recurrent model"),
        ("total_steps=5", "whose length is `epochs`"),
        ("loss.expectile=1", "loss.expectile must be from"),
        ("seed=0", "the dataset has no rewards"),
    ],
)
def test_mistakes_are_named(train_offline, override, message):
    with pytest.raises(UserError, match=message):
        train_offline({k: x for k, x in forks().items() if k != "rewards"}, override)
