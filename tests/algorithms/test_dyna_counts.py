import gymnasium as gym
import numpy as np
import pytest
from finite import Lock
from gymnasium import spaces
from helpers import configure, result_of, same, weights
from hypothesis import given
from hypothesis import strategies as st
from levels import Interrupt
from toys import Masked, SignalAt, Strict

import torchpolicy
from torchpolicy import UserError
from torchpolicy.algorithms.dyna import trials
from torchpolicy.algorithms.dyna.counts import CountModel
from torchpolicy.algorithms.dyna.settings import NULLS, ensemble_key
from torchpolicy.experience.replay import Replay
from torchpolicy.spaces.leaves import Spaces

LOCK = "loss=dyna", "env.id=finite:Lock-v0", "compile=false"


def counted(steps, states, actions):
    """Of (state, action, reward, next state, terminated) rows, added in two parts."""
    env = Spaces(spaces.Discrete(states), spaces.Discrete(actions), False)
    replay = Replay(env, len(steps), 1, seed=0)
    model = CountModel(env, replay, obeys_masks=True)
    for part in filter(None, (steps[: len(steps) // 2], steps[len(steps) // 2 :])):
        names = "obs", "action", "rewards", "next_obs", "terminated"
        replay.add(dict(zip(names, map(np.array, zip(*part, strict=True)), strict=True)))
        model.update()
    return model


def test_a_plan_by_hand():
    steps = [(0, 0, 1, 0, False), (0, 1, 0, 1, False), (0, 1, 2, 1, True), (1, 0, 30, 0, True)]
    model = counted(steps, states=2, actions=2)
    worth = model.plan(0.9, 0, np.zeros(0), 1000)
    assert worth[0] == pytest.approx([1 + 0.9 * 14.5, 1 + 0.9 * 30 / 2])
    assert worth[1, 0] == 30 and worth[1, 1] < 0  # what was not tried is not relied on
    assert model.plan(0.9, 1, np.zeros(0), 1000).argmax(1)[1] == 1  # but it is sought


@given(st.integers(0, 1000))
def test_a_plan_solves_the_bellman_equation_of_the_counts(seed):
    rng = np.random.default_rng(seed)
    pairs = [(s, a) for s in range(4) for a in range(3) for _ in range(rng.integers(1, 4))]
    steps = [(*x, rng.integers(-5, 5), rng.integers(4), rng.random() < 0.2) for x in pairs]
    model = counted([steps[i] for i in rng.permutation(len(steps))], states=4, actions=3)
    worth = model.plan(0.8, 0, np.zeros(0), 1000)[model.states({"obs": np.arange(4)})]
    for pair in set(pairs):
        backups = [
            r + 0.8 * worth[n].max() * (not ends) for *x, r, n, ends in steps if (*x,) == pair
        ]
        assert worth[pair] == pytest.approx(np.mean(backups), abs=1e-6)


@pytest.mark.parametrize("seen_as", ["number", "pair", "floats"])
def test_a_lock_is_opened_by_trying_what_is_untried(train, seen_as):
    run = train(*LOCK, f"+env.kwargs.seen_as={seen_as}", "total_steps=300")
    result = result_of(run)
    assert (result["planner"], result["states"], result["plan_agreement"]) == ("counts", 8, 1)
    assert torchpolicy.evaluate(run, episodes=1).lengths == [8]
    obs = np.array([Lock(seen_as).show(turns) for turns in range(8)])
    value = torchpolicy.load(run).compute_actions(obs)[2]["value"]
    assert value == pytest.approx(0.98 ** np.arange(7, -1, -1), abs=0.05)
    predicted = torchpolicy.load_dynamics(run).predict(obs, Lock.CODE)
    assert np.array_equal(predicted.next_obs[:-1], obs[1:])
    assert predicted.reward.tolist() == predicted.termination.tolist() == [0] * 7 + [1]


def test_cliff_walking_gets_its_optimum(train):
    run = train("loss=dyna", "env.id=CliffWalking-v1", "total_steps=1000", "dynamics.every=1000")
    assert result_of(run)["eval_return_mean"] == -13


def test_nested_choices_are_planned_together(train):
    space = spaces.Dict(a=spaces.MultiDiscrete([2, 3], start=[-1, 4]), b=spaces.MultiBinary(1))
    pays = lambda x: float(x["a"].tolist() == [-1, 6] and x["b"][0] == 1)  # noqa: E731
    run = train("loss=dyna", "compile=false", env=lambda: Strict(spaces.Discrete(2), space, pays))
    assert pays(torchpolicy.load(run).predict(1)[0])


@pytest.mark.parametrize("source", ["obs", "info"])
def test_masks_are_obeyed(train, source):
    run = train("loss=dyna", "planner=counts", "total_steps=50", env=lambda: Masked(source))
    assert result_of(run)["planner"] == "counts"


def test_a_resume_is_exact(train, tmp_path):
    options = "loss=dyna", "env.id=FrozenLake-v1", "total_steps=150", "planner=counts"
    options += "env.num_envs=2", "eval.episodes=0"
    with pytest.raises(KeyboardInterrupt):
        torchpolicy.train([*options, f"hydra.run.dir={tmp_path}/a"], callbacks=[Interrupt(74)])
    assert same(weights(torchpolicy.train([f"resume={tmp_path}/a"])), weights(train(*options)))


def test_a_stop_while_the_policy_is_taught_changes_nothing(train, tmp_path):
    options = *LOCK, "total_steps=100", "+hooks._target_=toys.SignalAt"
    whole, SignalAt.countdown = train(*options), 10
    with pytest.raises(KeyboardInterrupt):
        train(*options, f"hydra.run.dir={tmp_path}/a")
    assert result_of(tmp_path / "a")["status"] == "interrupted"
    assert same(weights(torchpolicy.train([f"resume={tmp_path}/a"])), weights(whole))


@pytest.fixture
def quick_ensemble(monkeypatch):
    monkeypatch.setitem(NULLS, "dynamics.updates", (2, 2))
    monkeypatch.setitem(NULLS, "imagination.iterations", (0, 0))
    monkeypatch.setattr(trials, "LONGEST", 10)


def test_a_policy_from_another_run_is_not_overwritten_by_a_plan(train, quick_ensemble):
    first = train(*LOCK, "total_steps=200")
    run = train(*LOCK, f"init_from={first}", "total_steps=5")
    assert result_of(run)["eval_return_mean"] == 1


def test_states_that_do_not_recur_go_to_the_ensemble(train, quick_ensemble):
    stop = "total_steps=1", "eval.episodes=0", "compile=false"
    run = train("loss=dyna", *stop, env=lambda: gym.make("CartPole-v1", max_episode_steps=5))
    assert result_of(run)["planner"] == "ppo"


def test_a_setting_of_the_ensemble_chooses_it():
    assert ensemble_key(configure("loss=dyna", "loss.gamma=0.9")) is None
    assert ensemble_key(configure("loss=dyna", "dynamics.members=3")) == "dynamics.members"
    with pytest.raises(UserError, match=r"dynamics\.members has no effect with planner=counts"):
        configure("loss=dyna", "dynamics.members=3", "planner=counts")


def test_continuous_actions_cannot_be_counted(train):
    with pytest.raises(UserError, match="planner=counts needs up to 1024 discrete actions"):
        train("loss=dyna", "planner=counts", "env.id=Pendulum-v1")
