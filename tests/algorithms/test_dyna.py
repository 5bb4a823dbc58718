import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import configure, result_of, same, sample, scalars
from toys import Camera, Counter, Masked, SignalAt, Strict

import torchpolicy
from torchpolicy import UserError, commands
from torchpolicy.algorithms.dyna import trials
from torchpolicy.algorithms.dyna.imagination import ImaginedEnvs, Rules
from torchpolicy.experience.replay import Replay
from torchpolicy.fastpath import Modes
from torchpolicy.runs import checkpoints

SMALL = ("loss=dyna", "dynamics.hidden=[16]", "dynamics.members=2", "imagination.num_envs=8")
SMALL += ("compile=false", "eval.max_steps=20", "epochs=1")
TINY = (*SMALL, "total_steps=60", "dynamics.every=20", "dynamics.updates=3")
TINY += ("imagination.iterations=2", "rollout_length=4")
FITTED = (*SMALL, "total_steps=60", "imagination.iterations=0", "dynamics.updates=150")
FITTED += (
    "dynamics.every=60",
    "loss.train_set_ratio=0.9",
    "dynamics.optimizer.lr=0.02",
    "dynamics.objective=mse",
)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(trials, "LONGEST", 10)


def state_of(run):
    return checkpoints.read(checkpoints.find(run))["training"]["algorithm"]


def replay_of(run):
    return state_of(run)["replay"]["columns"]


def imagine(run, start, horizon, penalty=np.inf):
    """The first imagined episode from the observation `start`."""
    dynamics = torchpolicy.load_dynamics(run)
    replay = Replay(dynamics.spaces, 1, 1, seed=0)
    replay.add({"obs": [[start]], "rewards": [1], "terminated": np.zeros(1, bool)})
    env = ImaginedEnvs(dynamics, replay, 1, Modes(compile=False))
    env.imagined.follow(np.zeros(1, int), Rules(horizon, penalty))
    env.reset([0])
    while not (episodes := env.step([np.zeros(1, int)])):
        pass
    return episodes[0], env


@pytest.mark.parametrize("objective", ["mse", "norm", "gaussian"])
def test_a_counter_is_learned(train, objective):
    run = train(*FITTED, f"dynamics.objective={objective}", env=Counter)
    predicted = torchpolicy.load_dynamics(run).predict([[0], [1], [2]], [0, 1, 0])
    assert predicted.next_obs.ravel() == pytest.approx([1, 2, 3], abs=1e-3)
    assert predicted.reward.tolist() == [1, 1, 1]
    assert predicted.termination == pytest.approx([0, 0, 1], abs=0.02)
    episode, env = imagine(run, start=2, horizon=5)
    assert (episode.length, env.terminated.item()) == (1, True)
    logged = scalars(run)
    assert logged["dynamics/imagined_return"] == [(60, 3)]
    for tag in ("train_loss", "validation_loss", "multi_step_error", "disagreement"):
        assert np.isfinite(logged[f"dynamics/{tag}"][0][1])


@pytest.mark.parametrize("backend", ["sync", "vector"])
def test_the_replay_holds_no_step_across_a_reset(train, backend):
    vector = lambda: gym.vector.SyncVectorEnv([Counter] * 2)  # noqa: E731
    rows = replay_of(train(*TINY, "env.num_envs=2", env=Counter if backend == "sync" else vector))
    assert (rows["next_obs"] - rows["obs"] == 1).all()
    assert (rows["terminated"] == (rows["next_obs"][:, 0] == 3)).all()
    later = rows["previous"] >= 0
    assert (later == (rows["obs"][:, 0] > 0)).all()
    assert (rows["next_obs"][rows["previous"][later]] == rows["obs"][later]).all()


def test_no_ending_is_learned_from_a_time_limit(train):
    run = train(*FITTED, env=lambda: Counter(10, terminates=False, truncates=True))
    predicted = torchpolicy.load_dynamics(run).predict([[5], [9]], [0, 0])
    assert predicted.next_obs.ravel() == pytest.approx([6, 10], abs=1e-3)
    assert not predicted.termination.any()
    episode, env = imagine(run, start=9, horizon=5)
    assert (episode.length, env.terminated.item(), env.truncated.item()) == (5, False, True)
    assert env.final["obs"].item() == 12.5  # the range seen, and a quarter of it
    episode, env = imagine(run, start=9, horizon=5, penalty=-7)
    assert (episode.length, episode.total_reward, env.terminated.item()) == (4, 4 - 7, True)


@pytest.mark.parametrize(
    ("dtype", "first", "change"), [(np.uint8, 7, -2), (np.float64, 1e9, 0.25)], ids=["u8", "f64"]
)
def test_a_change_neither_wraps_around_nor_loses_digits(train, dtype, first, change):
    def make():
        space = spaces.Box(0, 2 * first, (1,), dtype)
        moved = lambda t: (first + change * t.astype(float)).astype(dtype)  # noqa: E731
        return gym.wrappers.TransformObservation(Counter(), moved, space)

    dynamics = torchpolicy.load_dynamics(train(*FITTED, env=make))
    assert dynamics.model.deltas.mean.item() == change
    following = dynamics.predict(np.array([[first + change]], dtype), [0]).next_obs
    assert following.dtype == dtype
    assert following.item() == pytest.approx(first + 2 * change, abs=1e-3)


def test_discrete_states_are_learned(train):
    space = spaces.Dict(t=spaces.Discrete(4, start=-1), odd=spaces.MultiBinary(1))
    show = lambda t: {"t": int(t[0]) - 1, "odd": (t % 2).astype(np.int8)}  # noqa: E731
    run = train(*FITTED, env=lambda: gym.wrappers.TransformObservation(Counter(), show, space))
    predicted = torchpolicy.load_dynamics(run).predict({"t": [-1, 0], "odd": [[0], [1]]}, [0, 0])
    assert predicted.next_obs["t"].tolist() == [0, 1]
    assert predicted.next_obs["odd"].tolist() == [[1], [0]]


@pytest.mark.parametrize("exploration", ["sample", "epsilon_greedy", "random"])
def test_nested_spaces_get_legal_actions(train, exploration):
    parts = spaces.Box(300, 500, (2,), np.float64), spaces.MultiDiscrete([2, 3], start=[-1, 4])
    space = spaces.Dict(a=spaces.Tuple(parts), b=spaces.Discrete(3, start=-1))
    mode = "compile=auto" if exploration == "sample" else "compile=false"
    run = train(*TINY, f"exploration={exploration}", mode, env=lambda: Strict(space, space))
    rows = sample(space, 3)
    predicted = torchpolicy.load_dynamics(run).predict(rows, rows, rng=np.random.default_rng(0))
    assert gym.vector.utils.batch_space(space, 3).contains(predicted.next_obs)


@pytest.mark.parametrize("source", ["obs", "info"])
def test_masks_are_obeyed_and_predicted(train, source):
    run = train(*TINY, "exploration=random", env=lambda: Masked(source))
    rows = replay_of(run)
    assert len(set(rows["action"])) == 5
    assert ("next_action_mask" if source == "info" else "next_obs.action_mask") in rows


def test_exploration_follows_its_schedule_or_the_users_function(train):
    scheduled = "exploration=epsilon_greedy", "exploration.epsilon=[[29,1],[30,0]]"
    actions = replay_of(train(*TINY, *scheduled, "optimizer.lr=0", "env.id=toys:Const-v0"))[
        "action"
    ]
    assert (len(set(actions[:30])), len(set(actions[30:]))) == (2, 1)
    own = *TINY, "exploration._target_=toys.always_last"
    assert replay_of(train(*own, env=Counter))["action"].all()
    with pytest.raises(UserError, match=r"always_last chose 6, which is not in Discrete\(2\)"):
        train(*own, "+exploration.shift=5", env=Counter)


@pytest.mark.parametrize("override", ["loss.train_set_ratio=1", "total_steps=1"])
def test_undefined_metrics_are_left_out(train, override):
    logged = scalars(train(*TINY, override, env=Counter))
    assert "dynamics/train_loss" in logged
    assert not {"dynamics/validation_loss", "dynamics/multi_step_error"} & set(logged)
    assert np.isfinite([value for series in logged.values() for _, value in series]).all()


def test_the_users_functions_replace_the_predictions(train):
    own = "loss.predict_reward=false", "loss.reward_function=toys.doubled"
    run = train(*FITTED, *own, "loss.termination_function=toys.past_one", env=Counter)
    episode, _ = imagine(run, start=0, horizon=5)
    assert (episode.length, episode.total_reward) == (2, pytest.approx(2 + 4, abs=0.01))
    assert torchpolicy.load_dynamics(run).model.seen_rewards.ravel().tolist() == [2, 6]
    with pytest.raises(UserError, match="A termination must be from 0 to 1"):
        train(*TINY, "loss.termination_function=toys.doubled", env=Counter)
    with pytest.raises(UserError, match=r"one_number returned shape \(\) for 8 rows"):
        train(*TINY, own[0], "loss.reward_function=toys.one_number", env=Counter)


def test_the_policy_learns_from_imagined_steps_alone(train):
    paying = lambda: Strict(spaces.Discrete(2), spaces.Discrete(3, start=-1), lambda a: a == -1)  # noqa: E731
    loss = "loss._target_=torchpolicy.losses.actor_critic", "imagination.iterations=15"
    run = train(*FITTED, *loss, env=paying)
    assert (torchpolicy.load(run).compute_actions([0, 1])[0] == -1).all()
    result = result_of(run)
    assert (result["env_steps"], result["updates"], result["dynamics_updates"]) == (60, 15, 150)


def test_a_relapse_is_not_released(train):
    run = train(*FITTED, "env.id=toys:Brittle-v0", "imagination.iterations=15")
    assert result_of(run)["eval_return_mean"] == 5
    learned = torchpolicy.load(run).get_weights()
    saved = checkpoints.read(file := checkpoints.find(run))
    saved["training"]["newest"]["model.actor.4.bias"][:] = [-100, 100]
    checkpoints.write(file, saved)
    torchpolicy.train([f"resume={run}", "total_steps=70", "dynamics.updates=1"])
    assert scalars(run)["dynamics/imagined_return"][-1][1] < 1
    assert same(torchpolicy.load(run).get_weights(), learned)
    assert result_of(run)["released_at_step"] == 60
    assert result_of(run)["eval_return_mean"] == 5


@pytest.mark.parametrize("updates", [3, 6])  # in the middle of a round, and of the last one
def test_stopping_changes_nothing_and_its_real_steps_are_counted(train, tmp_path, updates):
    options = *TINY, "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=18", "dynamics.elites=1"
    whole = train(*options)
    SignalAt.countdown = updates - (updates == 6)
    with pytest.raises(KeyboardInterrupt):
        train(*options, "+hooks._target_=toys.SignalAt", f"hydra.run.dir={tmp_path}/stop")
    run = torchpolicy.train([f"resume={tmp_path}/stop"])
    assert same(torchpolicy.load(run).get_weights(), torchpolicy.load(whole).get_weights())
    ours, theirs = state_of(run)["dynamics"], state_of(whole)["dynamics"]
    assert same(ours["weights"], theirs["weights"])
    assert same(ours["optimizer"]["0"], theirs["optimizer"]["0"])
    assert same(replay_of(run), replay_of(whole))
    steps = [step for step, _ in scalars(run)["schedule/lr"]]
    assert steps == [step for step, _ in scalars(whole)["schedule/lr"]]
    counts = [result_of(run)[f"{kind}env_steps"] for kind in ("", "eval_", "resume_")]
    assert counts == [60, 2 * 18, 40 % 18 if updates == 3 else 0]


@pytest.mark.parametrize(("fault", "backend"), [("raise", "sync"), ("kill", "async")])
def test_real_steps_outlive_an_error(train, tmp_path, fault, backend):
    env = "env.id=toys:Faulty-v0", f"+env.kwargs.fault={fault}", f"env.backend={backend}"
    with pytest.raises((ZeroDivisionError, UserError)):
        train(*TINY, "checkpoint.every=0", *env)
    assert replay_of(tmp_path / "run0")["obs"].ravel().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_run_whose_model_diverged_goes_on_at_a_lower_rate(train, tmp_path):
    with pytest.raises(UserError, match=r"Lower dynamics\.optimizer\.lr"):
        train(*TINY, "dynamics.optimizer.lr=1e12", "exploration._target_=toys.always_last")
    changes = "dynamics.optimizer.lr=1e-3", "env.replay_on_resume=false", "exploration=sample"
    run = torchpolicy.train([f"resume={tmp_path}/run0", *changes])
    assert torchpolicy.load_dynamics(run).model.rewards.count == 60
    assert result_of(run)["resume_env_steps"] == 0
    assert not replay_of(run)["action"][20:].all()


def test_a_policy_from_another_run_is_not_made_curious(train):
    options = *TINY, "env.id=Acrobot-v1", "optimizer.lr=0.1"
    first, others = (train(*options, f"imagination.curiosity={x}") for x in (0, 9))
    assert not same(replay_of(first), replay_of(others))
    start = *options, f"init_from={first}"
    assert same(*(replay_of(train(*start, f"imagination.curiosity={x}")) for x in (0, 9)))


def test_a_dataset_seeds_the_replay_and_a_clone_the_policy(train):
    teacher = train("loss=a2c", "env.id=toys:Counter-v0", "compile=false")
    commands.record(teacher, None, "mine/count-v0", 10, True, None, None)
    clone = train("loss=bc", "data.source=mine/count-v0", "compile=false")
    start = "data.source=mine/count-v0", f"init_from={clone}", "eval.episodes=0"
    run = train(*FITTED, *start, "total_steps=1")
    assert (result_of(run)["env_steps"], result_of(run)["eval_env_steps"]) == (1, 0)
    assert replay_of(run)["next_obs"].ravel().tolist() == [1, 2, 3] * 10 + [1]
    assert result_of(run)["dynamics_updates"] == 300  # one fit comes before the first real step
    assert torchpolicy.load_dynamics(run).predict([[2]], [0]).termination > 0.9
    logits = (torchpolicy.load(x).compute_actions([[1]])[2]["logits"] for x in (run, clone))
    assert np.array_equal(*logits)


def test_endings_are_learned_from_a_file_without_last_observations(train, save):
    obs = np.tile([0.0, 1, 2], 20)
    source = save(obs=obs, acts=np.arange(60) % 2, rewards=np.ones(60), terminals=obs == 2)
    run = train(*FITTED, source, "total_steps=1", env=Counter)
    predicted = torchpolicy.load_dynamics(run).predict([[1], [2]], [0, 0])
    assert predicted.termination == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize(
    ("overrides", "env", "message"),
    [
        ([], Camera, "cannot model images"),
        (["model=mlp"], Camera, "cannot model images"),
        (["model=lstm"], Counter, "recurrent"),
        (["model.prev_action=true"], Counter, "recurrent"),
    ],
)
def test_what_cannot_be_modelled_is_refused(train, overrides, env, message):
    with pytest.raises(UserError, match=message):
        train(*TINY, *overrides, env=env)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss=dyna loss.predict_reward=false", "needs a reward function"),
        ("loss=dyna loss.reward_function=toys.doubled", "Add loss.predict_reward=false"),
        ("loss=dyna loss.termination_function=toys.prefers_one", "must take"),
        ("loss=dyna loss.train_set_ratio=0", "greater than 0"),
        ("loss=dyna dynamics.elites=9", "at most dynamics.members"),
        ("loss=dyna imagination.horizon=0", "at least 1"),
        ("loss=dyna exploration=epsilon_greedy exploration.epsilon=2", "at most 1"),
        ("loss=dyna data.patience=3", "no effect with loss=dyna"),
        ("loss=ppo dynamics.members=3", "no effect with loss=ppo"),
        ("loss=ppo loss.train_set_ratio=0.5", "no effect with loss=ppo"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())
