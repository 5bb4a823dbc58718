import re
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from goals import Bits, LastMask
from gymnasium import spaces
from helpers import result_of, same, sample, scalars, weights
from levels import Interrupt
from toys import Camera, Const, Masked, Strict

import torchpolicy
from torchpolicy import Callback, UserError
from torchpolicy.models import Model
from torchpolicy.runs import checkpoints

SMALL = "model.hidden=[16]", "minibatch_size=16"
DQN, SAC = (
    ("loss=dqn", *SMALL),
    ("loss=sac", *SMALL, "model.critic_hidden=[16]", "replay.updates_per_step=1"),
)
NESTED = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3, start=1)]))
PUSHES = spaces.Dict(x=spaces.Box(2, 5, (2,)), n=spaces.Box(0, 9, (1,), np.int64))


class Inside(Callback):
    def on_end(self, run):
        self.algorithm = run._loop.algorithm

    def replay(self):
        ring = self.algorithm._replay
        return ring.gather(ring.draw(np.random.default_rng(0), 2000), 1, 1.0)


def inside(folder, *overrides, env=None):
    options = ["total_steps=200", "eval.episodes=0", f"hydra.run.dir={folder}", *overrides]
    torchpolicy.train(options, env, callbacks=[found := Inside()])
    return found


@pytest.mark.parametrize(
    ("options", "reward"),
    [
        (DQN, 1),
        (DQN, -1e4),
        ((*SAC, "+env.kwargs.continuous=true", "groups.critic.target_rate=0.02"), 1),
    ],
    ids=["dqn", "costs", "sac"],
)
def test_a_constant_reward_is_worth_ten_times_itself_across_time_limits(train, options, reward):
    quick = "loss.gamma=0.9", "replay.updates_per_step=1", "total_steps=2500", "optimizer.lr=1e-2"
    run = train(*options, "env.id=goals:Flat-v0", f"+env.kwargs.reward={reward}", *quick)
    value = torchpolicy.load(run).compute_actions(np.ones((1, 1)))[2]["value"]
    assert value == pytest.approx(10 * reward, rel=0.02)


@pytest.mark.parametrize("options", [DQN, SAC], ids=["dqn", "sac"])
def test_the_units_of_rewards_and_observations_change_nothing(train, options):
    def make(unit):
        env = gym.make("CartPole-v1" if options is DQN else "Pendulum-v1")
        box = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs * unit, box)
        return gym.wrappers.TransformReward(env, lambda reward: reward / unit)

    first, second = (weights(train(*options, env=partial(make, unit))) for unit in (1, 2**12))
    assert all(np.allclose(x, second[k], atol=1e-4) for k, x in first.items() if "model." in k)


@pytest.mark.slow
def test_dqn_learns_cartpole_and_sac_pendulum(train):
    run = train("loss=dqn", "total_steps=10000", "eval.episodes=10")
    assert result_of(run)["eval_return_mean"] > 150
    quick = "replay.updates_per_step=1", "model.hidden=[64,64]", "model.critic_hidden=[64,64]"
    run = train("loss=sac", "env.id=Pendulum-v1", "total_steps=5000", "eval.episodes=30", *quick)
    assert result_of(run)["eval_return_mean"] > -300


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (DQN, partial(Strict, NESTED, spaces.MultiDiscrete([2, 3]))),
        (SAC, partial(Strict, NESTED, PUSHES)),
        ((*SAC, "exploration=epsilon_greedy"), partial(Strict, Camera.observation_space, PUSHES)),
        ((*DQN, "env.num_envs=3"), Camera),
        *((DQN, partial(Masked, source)) for source in ("obs", "info", "method")),
        ((*DQN, "model._target_=toys.Linear", "exploration=sample"), None),
        ((*DQN, "exploration=random", "exploration._target_=toys.always_last"), Strict),
        ((*DQN, "env.num_envs=2", "env.backend=envpool", "loss.gamma=[[0,0.5],[99,0.9]]"), None),
    ],
)
def test_it_trains_with_legal_actions_as_eager_mode_would(train, options, env):
    fast, eager = (
        train(*options, "total_steps=60", f"compile={x}", env=env) for x in ("auto", "false")
    )
    assert result_of(fast)["updates"] > 0
    assert "eagerly, since" not in (fast / "train.log").read_text()
    for name, array in weights(fast).items():  # Adam's first steps blow up a gradient's rounding
        assert np.abs(array - weights(eager)[name]).mean() < 1e-3, name


@pytest.mark.parametrize("kind", ["sync", "async", "next step", "same step"])
def test_a_time_limits_target_has_the_mask_of_the_last_observation(tmp_path, kind):
    mode = "NextStep" if kind == "next step" else "SameStep"
    vector = partial(gym.vector.SyncVectorEnv, [LastMask] * 2, autoreset_mode=mode)
    options, env = ([], vector) if " " in kind else ([f"env.backend={kind}"], LastMask)
    batch = inside(tmp_path, *DQN, *options, env=env).replay()
    assert np.unique(batch["next_action_mask"][~batch["terminated"]], axis=0).tolist() == [[1, 0]]


def test_a_tensor_envs_last_mask_is_kept_too(tmp_path):
    from tensor_toys import Cards

    class Discrete(Cards):
        action_space = spaces.Discrete(4)

        def step(self, state, action, noise):
            return noise, action.float(), action > 9

    batch = inside(tmp_path, *DQN, "env.num_envs=2", env=Discrete).replay()
    assert np.array_equal(batch["next_action_mask"].argmin(1), batch["next_obs.card"] - 1)
    assert batch["action_mask"][np.arange(2000), batch["action"]].all()


def test_random_steps_are_epsilons_share_and_are_held(tmp_path):
    def actions(name, *options):
        ring = inside(tmp_path / name, *DQN, *fixed, *options, env=env).algorithm._replay
        return ring._columns["action"][ring._columns["is_step"]]

    env = partial(Strict, spaces.Discrete(1), spaces.Discrete(1000))
    fixed = "optimizer.lr=0", "exploration.epsilon=0.3", "replay.start=0", "total_steps=8000"
    fixed += ("replay.updates_per_step=0.001",)
    for hold, repeats in ((1, 0), (4, 1 - 1 / 1.84)):  # 1.84 is the mean of min(Zipf(2), 4)
        taken = actions(str(hold), f"exploration.hold={hold}")
        is_random = taken != np.bincount(taken).argmax()
        assert is_random.mean() == pytest.approx(0.3, abs=0.03)
        assert (taken[1:] == taken[:-1])[is_random[1:]].mean() == pytest.approx(repeats, abs=0.04)


def demonstrations(save, count=300):
    rng = np.random.default_rng(0)
    obs, ends = rng.normal(size=(count, 4)), np.arange(count) % 10 == 9
    return save(obs=obs, acts=obs[:, 2] > 0, rewards=np.full(count, 7), terminals=ends)


@pytest.mark.parametrize("case", ["dqn", "sac", "wrapped", "goals", "data"])
def test_a_stopped_run_resumes_exactly(train, tmp_path, save, case):
    options = {
        "dqn": (*DQN, "env.num_envs=3", "env.backend=tensor"),
        "sac": (*SAC, "env.id=Pendulum-v1", "replay.updates_per_step=0.37"),
        "wrapped": (*DQN, "replay.capacity=50"),
        "goals": (*DQN, "env.id=goals:Bits-v0", "+env.kwargs.bits=3"),
        "data": (*DQN, demonstrations(save), "env.id=CartPole-v1"),
    }[case]
    whole, run = train(*options, "total_steps=420"), tmp_path / "stopped"
    with pytest.raises(KeyboardInterrupt):
        stopped = [*options, "total_steps=420", "eval.every=0", f"hydra.run.dir={run}"]
        torchpolicy.train(stopped, callbacks=[Interrupt(150)])
    for file in tmp_path.glob("*.npz"):
        file.unlink()
    assert result_of(run)["env_steps"] < 420
    assert same(weights(torchpolicy.train({"resume": run})), weights(whole))
    assert "not exact" not in (run / "train.log").read_text()


def test_a_signal_between_two_steps_of_a_round_loses_neither(train, tmp_path):
    def make(at=-1):
        def count(reward):
            calls.append(reward)
            if len(calls) == at:
                Interrupt(0).on_log(mock.Mock(steps=0), {})
            return reward

        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), count)

    calls, options = [], (*DQN, "eval.episodes=0")
    with pytest.raises(KeyboardInterrupt):
        train(*options, f"hydra.run.dir={tmp_path}/run", env=partial(make, 107))
    assert len(calls) == 107
    run = torchpolicy.train({"resume": tmp_path / "run"}, make)
    assert same(weights(run), weights(train(*options, env=make)))


def test_the_replay_is_apart_and_a_kill_between_the_files_leaves_a_run(train, tmp_path):
    class Killed(BaseException):
        pass

    def save_until_killed(path, *contents):
        if path.stem == "latest" and len([*path.parent.glob("replay-*")]) == 2 and next(chances):
            raise Killed
        real(path, *contents)

    real, chances, run = checkpoints._save, iter([False, False, True]), tmp_path / "killed"
    options = *DQN, "checkpoint.every=40"
    with mock.patch.object(checkpoints, "_save", save_until_killed), pytest.raises(Killed):
        train(*options, f"hydra.run.dir={run}")
    assert len([*run.glob("checkpoints/replay-*")]) == 2
    assert same(weights(torchpolicy.train({"resume": run})), weights(train(*options)))
    (replay,) = run.glob("checkpoints/replay-*")
    saved = checkpoints.load(run)["training"]["algorithm"]["replay"]
    assert saved == {"$file": replay.name}
    replay.write_bytes(replay.read_bytes()[:-9])
    with pytest.raises(UserError, match="delete it to resume without it"):
        torchpolicy.train({"resume": run})
    copy = replay.rename(replay.with_stem("replay-backup"))
    torchpolicy.train({"resume": run, "total_steps": 300})
    assert copy.exists()
    assert "the replay's file is missing" in (run / "train.log").read_text()
    assert 100 <= scalars(run)["replay/size"][-1][1] < 120


def test_a_dataset_is_its_share_of_every_minibatch(tmp_path, save):
    options = *DQN, demonstrations(save), "env.id=CartPole-v1", "data.share=0.25", "loss.n_step=1"
    batch = inside(tmp_path / "run", *options).algorithm._sampler.batch
    assert (batch["rewards"].reshape(-1, 16) == 7).sum(1).tolist() == [4] * 5


def test_a_datasets_steps_with_no_known_next_mask_are_left_out(tmp_path, save):
    obs = np.arange(300.0)[:, None].repeat(2, 1)
    masks, cut = np.eye(5)[np.arange(300) % 5], np.arange(300) % 7 == 6
    arrays = {"obs": obs, "next_obs": obs + 1, "acts": masks.argmax(1), "action_mask": masks}
    arrays |= {"rewards": np.ones(300), "terminals": np.zeros(300), "timeouts": cut}
    env = partial(Masked, "info")
    ring = inside(tmp_path / "run", *DQN, save(**arrays), env=env).algorithm._dataset
    batch = ring.gather(ring.draw(np.random.default_rng(0), 2000), 3, 1.0)
    assert np.array_equal(batch["next_action_mask"].argmax(1), batch["next_obs"][:, 0] % 5)
    order = np.random.default_rng(0).permutation(300)
    with pytest.raises(UserError, match="not followed by their next one"):
        inside(tmp_path / "no", *DQN, save(**{k: x[order] for k, x in arrays.items()}), env=env)


def test_your_own_model_learns_values_whatever_its_parts_are_named(tmp_path):
    class Mine(Model):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.model = torch.nn.Linear(2, 2)

        def forward(self, obs):
            return self.model(obs), obs[:, 0]

    class Stays(Const):
        observation_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            self.state = int(self.np_random.integers(2))
            return self.state, {}

        def step(self, action):
            return self.state, float(self.state), False, True, {}

    options = {"loss": "dqn", "loss.gamma": 0.5, "total_steps": 2000, "optimizer.lr": 0.03}
    run = torchpolicy.train(options | {"hydra.run.dir": tmp_path}, Stays, model=Mine)
    assert torchpolicy.load(run).compute_actions([0, 1])[2]["value"] == pytest.approx(
        [0, 2], abs=0.05
    )


def test_a_run_that_starts_from_another_keeps_its_scales(train):
    def scale(run):
        return torchpolicy.load(run).network.normalizers["obs"].scale

    first = train(*DQN, "total_steps=1000", "least_spread=1")
    later = train("loss=dqn", f"init_from={first}", "total_steps=20", "least_spread=1")
    assert (scale(later) <= scale(first)).all()


def test_hindsight_scales_for_the_goals_and_rewards_that_it_gives(train):
    class Far(gym.Env):
        """Its goal hardly varies, and is never reached."""

        action_space, line = spaces.Discrete(2), spaces.Box(-9, 9, (1,))
        observation_space = spaces.Dict(achieved_goal=line, desired_goal=line)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.goal = 8 + self.np_random.normal(0, 1e-3, 1)
            return self.step(0)[0], {}

        def step(self, action):
            obs = {"achieved_goal": self.np_random.uniform(-1, 1, 1), "desired_goal": self.goal}
            return obs, 0.0, False, self.np_random.random() < 0.1, {}

        def compute_reward(self, achieved, desired, info):
            return 50.0 * (abs(achieved - desired).max() < 0.1) - info.get("cost", 0)

        def compute_terminated(self, achieved, desired, info):
            return info["fell"]

    normalizers = torchpolicy.load(train(*DQN, env=Far)).network.normalizers
    assert normalizers["obs.desired_goal"](torch.zeros(1)).abs() < 2
    assert normalizers["returns"].scale == pytest.approx(4 / 50)


@pytest.mark.slow
def test_hindsight_flips_bits_where_dqn_alone_does_not(train):
    options = "loss=dqn", "total_steps=12000", "eval.episodes=50", "minibatch_size=64"
    runs = [train(*options, f"replay.hindsight={x}", env=lambda: Bits(11)) for x in ("auto", 0)]
    solved = [np.mean(np.array(torchpolicy.evaluate(x, Bits(11), 50).returns) > -11) for x in runs]
    assert solved[0] > 0.8 and solved[1] < 0.3


def test_gamma_suits_a_goal_envs_time_limit_unless_it_is_given(train):
    def gamma(*options):
        return torchpolicy.load(train(*DQN, "total_steps=20", *options)).config.settings.loss.gamma

    goals = "env.id=goals:Bits-v0", "+env.kwargs.max_episode_steps=10"
    assert [gamma(), gamma(*goals), gamma(*goals, "loss.gamma=0.99")] == [0.99, 0.8, 0.99]


def test_hindsight_is_dropped_or_refused_if_rewards_are_not_compute_rewards(train):
    run = train(*DQN, "env.backend=async", env=lambda: Bits(bonus=0.5))
    assert "not relabelled in hindsight, since a step's reward" in (run / "train.log").read_text()
    with pytest.raises(UserError, match=r"replay\.hindsight cannot work: a step's reward was -0"):
        train(*DQN, "replay.hindsight=true", env=lambda: Bits(bonus=0.5))


@pytest.mark.parametrize(
    ("loss", "env"), [("loss=dqn", "CartPole-v1"), ("loss=sac", "Pendulum-v1")]
)
def test_it_starts_from_a_clone_an_actor_critic_or_itself_and_exports(train, tmp_path, loss, env):
    teacher = train("loss=a2c", f"env.id={env}", "total_steps=2000", "model.hidden=[8]")
    torchpolicy.record(teacher, dataset="mine/shown-v0", episodes=2)
    clone = train("loss=bc", "data.source=mine/shown-v0", "epochs=30")
    obs = sample(gym.make(env).observation_space, 50).clip(-1, 1)
    for source in (clone, teacher):
        run = train(loss, f"init_from={source}", "optimizer.lr=0", "total_steps=40")
        ours, theirs = (torchpolicy.load(x).compute_actions(obs)[0] for x in (run, source))
        np.testing.assert_allclose(ours, theirs, atol=0.011)
    again = train(loss, f"env.id={env}", f"init_from={run}")
    assert result_of(again)["updates"] > 0
    assert torchpolicy.load(again).export_model(tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss=sac", "needs continuous actions, but the env's are Discrete(2).\nUse loss=dqn"),
        ("loss=dqn env.id=Pendulum-v1", "Use loss=sac"),
        ("loss=dqn model=lstm", "cannot train a recurrent model"),
        ("loss=dqn replay.hindsight=4", "no achieved_goal"),
        ("loss=dqn loss.huber=0", "loss.huber must be from"),
        ("loss=sac loss.target_std=1", "loss.target_std must be from"),
        (
            "loss=sac model._target_=toys.Linear",
            "subclass of torchpolicy.models.action_values.Soft",
        ),
        ("loss=dqn replay.start=200", "leaves nothing"),
        ("loss=dqn replay.capacity=5", "too small"),
        ("loss=dqn +model.duelling=true", "Did you mean dueling"),
        ("loss=ppo replay.capacity=5", "use loss=sac or loss=dqn"),
        ("loss=dqn buffer_size=5", "Did you mean replay.capacity"),
    ],
)
def test_mistakes_are_named(train, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(*overrides.split())
