import gymnasium as gym
import numpy as np
import pytest
from finite import Lock
from gymnasium import spaces
from helpers import result_of, same, weights
from levels import Interrupt

import torchpolicy
from torchpolicy import UserError
from torchpolicy.algorithms.cloning import algorithm as cloning
from torchpolicy.algorithms.dyna import trials
from torchpolicy.algorithms.dyna.logged_episodes import episodes_of
from torchpolicy.data.dataset import Dataset
from torchpolicy.runs import checkpoints

OFFLINE = "loss=dyna", "total_steps=0", "compile=false"
SMALL = "dynamics.hidden=[32]", "dynamics.members=3", "imagination.num_envs=64", "epochs=2"
SMALL += "model.hidden=[16]", "dynamics.optimizer.lr=0.02", "imagination.horizon=5"
TINY = *OFFLINE, *SMALL, "dynamics.updates=5", "imagination.iterations=10"
FITTED = *OFFLINE, *SMALL, "dynamics.updates=300", "imagination.iterations=40", "optimizer.lr=0.01"
PROBES = np.linspace(-0.5, 0.5, 5)[:, None]


@pytest.fixture(autouse=True)
def short_cloning(monkeypatch):
    monkeypatch.setattr(cloning, "DEFAULT_UPDATES", 1000)
    monkeypatch.setattr(trials, "LONGEST", 40)


class Oven(gym.Env):
    """More heat pays more up to 7, and above that it burns."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x * np.float32(0.9)
        return self.x, float(action[0]) if action[0] <= 7 else -50.0, False, self.t == 5, {}


def logged(make, act, rows=1000):
    env, rng, steps = make(), np.random.default_rng(0), []
    obs = env.reset(seed=0)[0]
    for _ in range(rows):
        following, *outcome, _ = env.step(action := act(obs, rng))
        steps.append((obs, action, following, *outcome))
        obs = env.reset()[0] if any(outcome[1:]) else following
    names = "observations", "actions", "next_observations", "rewards", "terminals", "timeouts"
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def noisy(obs, rng):
    return rng.uniform(2, 4, 1).astype(np.float32)


def test_it_improves_on_the_logs_with_no_env_and_says_how_far(train, save):
    run = train(*FITTED, save(**logged(Oven, noisy)))
    result = result_of(run)
    assert (result["env_steps"], result["eval_env_steps"]) == (0, 0)
    assert result["logged_return"] == pytest.approx(15, abs=0.3)
    assert result["imagined_logged_return"] == pytest.approx(15, abs=1)
    real = torchpolicy.evaluate(run, env=Oven, episodes=20).mean
    assert real > 16.5 and result["imagined_return"] == pytest.approx(real, abs=1)
    assert "How far to trust the model" in (run / "train.log").read_text()


def test_it_keeps_to_what_the_logs_cover(train, save):
    run = train(*FITTED, save(**logged(Oven, noisy)), env=Oven)
    assert 16.5 < result_of(run)["eval_return_mean"] < 25


def test_a_deterministic_controller_is_not_made_worse(train, save):
    run = train(*FITTED, save(**logged(Oven, lambda obs, rng: 5 + obs)), env=Oven)
    assert torchpolicy.load(run).compute_actions(PROBES)[0] == pytest.approx(5 + PROBES, abs=0.3)


def test_with_nothing_to_gain_the_result_is_the_clone_of_bc(train, save):
    source = save(**logged(Oven, noisy, 300))
    runs = (
        train(*TINY, source, "imagination.iterations=0"),
        train("loss=bc", source, "epochs=null", "model.hidden=[16]", "compile=false"),
    )
    ours, clones = (torchpolicy.load(run).compute_actions(PROBES)[0] for run in runs)
    assert np.array_equal(ours, clones)


def test_a_finite_world_is_planned_exactly(train, save):
    def clumsy(obs, rng):
        return Lock.CODE[obs + 2] if rng.random() < 0.7 and obs != 1 else rng.integers(3)

    rows = logged(lambda: gym.make("Lock-v0"), clumsy, 3000)
    run = train(*OFFLINE, save(**rows))
    torchpolicy.train([f"resume={run}", "imagination.iterations=400"])
    assert result_of(run)["planner"] == "counts"
    assert torchpolicy.evaluate(run, env="finite:Lock-v0", episodes=1).lengths == [8]


def test_a_resume_is_exact_and_may_go_further(train, save, tmp_path):
    options = *TINY, save(**logged(Oven, noisy, 100))
    with pytest.raises(KeyboardInterrupt):
        torchpolicy.train([*options, f"hydra.run.dir={tmp_path}/a"], callbacks=[Interrupt(4)])
    runs = torchpolicy.train([f"resume={tmp_path}/a"]), train(*options)
    assert same(*(checkpoints.load(run, "latest")["training"]["newest"] for run in runs))
    assert same(*map(weights, runs))
    torchpolicy.train([f"resume={tmp_path}/a", "imagination.iterations=12"])
    assert result_of(runs[0])["iterations"] == 12


def test_a_later_run_goes_on_with_the_logs_and_the_same_actions(train, save):
    first = train(*TINY, save(**logged(Oven, noisy, 100)))
    more = "loss=dyna", f"init_from={first}", "total_steps=10", "compile=false", "optimizer.lr=0"
    run = train(*more, "dynamics.updates=2", "imagination.iterations=1", env=Oven)
    before, after = (torchpolicy.load(x) for x in (first, run))
    assert before.action_space.high < 4 and after.action_space == Oven.action_space
    assert after.compute_actions(PROBES)[0] == pytest.approx(before.compute_actions(PROBES)[0])
    assert torchpolicy.load_dynamics(run).model.rewards.count == 110


@pytest.mark.parametrize(
    ("lengths", "terminates", "is_ordered", "expected"),
    [
        ([20, 20, 7], [0, 0, 0], True, (3, 20, False)),
        ([9, 38, 12], [1, 1, 0], True, (3, 0, False)),  # the log's end is no time limit
        ([9, 30, 12], [1, 0, 1], True, (3, 30, False)),
        ([5, 35, 20], [0, 0, 0], False, (3, 20, True)),
        ([100], [0], True, (2.5, 0, True)),
    ],
)
def test_imagined_episodes_are_as_long_as_real_ones(lengths, terminates, is_ordered, expected):
    starts, terminated = np.zeros((2, sum(lengths)), bool)
    ends = np.cumsum(lengths)
    starts[ends - lengths], terminated[ends - 1] = True, terminates
    assert episodes_of(Dataset({}, {}, starts, terminated=terminated), is_ordered) == expected


def test_it_needs_data_with_rewards(train, save):
    with pytest.raises(UserError, match=r"data\.source"):
        train(*OFFLINE)
    rows = logged(Oven, noisy, 10)
    del rows["rewards"]
    with pytest.raises(UserError, match="no rewards"):
        train(*OFFLINE, save(**rows))
