import json
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from commands import start
from helpers import result_of, scalars, wait_until
from minari.data_collector import EpisodeBuffer
from toys import Counter

import torchpolicy
from torchpolicy import UserError, cli


def record(run, dataset, *options):
    cli.main(["record", str(run), "--dataset", dataset, "--episodes", "3", *options])
    return minari.load_dataset(dataset)


def foreign(env, dataset_id="theirs-v0", **options):
    """A dataset that Minari alone has made."""
    buffers = []
    for seed in range(3):
        observations = [env.reset(seed=seed)[0]]
        actions = [env.action_space.sample() for _ in range(5)]
        observations += [env.step(action)[0] for action in actions]
        ends = {"terminations": [False] * 5, "truncations": [False] * 4 + [True]}
        steps = {"observations": observations, "actions": actions, "rewards": [0.0] * 5}
        buffers.append(EpisodeBuffer(**steps, **ends))
    with warnings.catch_warnings(action="ignore"):
        return minari.create_dataset_from_buffers(dataset_id, buffers, env, **options)


@pytest.mark.parametrize("env", ["env.id=Pendulum-v1", "env.id=toys:Camera-v0"])
def test_minari_reads_back_exactly_what_the_env_gave(train, env):
    run = train("loss=a2c", env, "compile=false")
    dataset, policy = record(run, "mine/demo-v0"), torchpolicy.load(run)
    replayed = dataset.recover_environment()
    seeds = [each["seed"] for each in dataset.storage.get_episode_metadata(range(3))]
    for episode, seed in zip(dataset.iterate_episodes(), seeds, strict=True):
        steps = [replayed.reset(seed=seed), *map(replayed.step, episode.actions)]
        observations = np.stack([step[0] for step in steps])
        assert episode.observations.dtype == observations.dtype
        assert episode.observations.tobytes() == observations.tobytes()
        columns = episode.rewards, episode.terminations, episode.truncations
        assert list(zip(*columns, strict=True)) == [step[1:4] for step in steps[1:]]
        expected = policy.compute_actions(observations[:-1])[0]
        np.testing.assert_allclose(episode.actions, expected, atol=1e-5)


def test_a_dataset_is_never_overwritten(train):
    run = train("loss=a2c", "compile=false")
    steps = record(run, "demo-v0").total_steps
    with pytest.raises(SystemExit, match="exists already"):
        record(run, "demo-v0", "--explore")
    with pytest.raises(SystemExit, match="not a Minari id"):
        record(run, "demo")
    assert minari.load_dataset("demo-v0").total_steps == steps


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_masks_and_nested_spaces_go_from_a_run_to_its_clone(train, source):
    env = "env.id=toys:Masked-v0", f"+env.kwargs.source={source}"
    record(train("loss=a2c", *env, "compile=false"), "masked-v0", "--explore")
    clone = train("loss=bc", "data.source=masked-v0", "model=gru", "model.prev_action=true")
    assert result_of(clone)["eval_env_steps"] > 0  # the env fails on a masked action
    assert scalars(clone)["loss/entropy"][0][1] < np.log(4)


@pytest.mark.parametrize("where", ["theirs-v0", "{}/theirs-v0", "{}/theirs-v0/data"])
def test_the_env_and_its_wrappers_come_from_the_dataset(train, tmp_path, where):
    foreign(gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1", g=3.0), 2))
    source = where.format(tmp_path / "datasets")
    policy = torchpolicy.load(train("loss=bc", f"data.source={source}", "compile=false"))
    assert (policy.config.env.id, policy.config.env.kwargs["g"]) == ("Pendulum-v1", 3.0)
    assert policy.observation_space.shape == (2, 3)


@pytest.mark.parametrize("fault", ["simulator", "wrapper"])
def test_cloning_goes_on_without_the_datasets_env(train, tmp_path, fault):
    file = foreign(gym.make("Pendulum-v1")).storage.data_path / "metadata.json"
    metadata = json.loads(file.read_text())
    spec = json.loads(metadata["env_spec"])
    if fault == "simulator":
        spec |= {"id": "Gone-v0", "entry_point": "not_installed:Env"}
    else:
        spec["additional_wrappers"] = [{"name": "x", "entry_point": "os:system", "kwargs": {}}]
    file.write_text(
        json.dumps(metadata | dict.fromkeys(["env_spec", "eval_env_spec"], json.dumps(spec)))
    )
    run = train("loss=bc", "data.source=theirs-v0", "compile=false")
    assert "cannot be used" in (run / "train.log").read_text()
    assert result_of(run)["eval_return_mean"] is None
    assert "validation/action_error" in scalars(run)
    assert torchpolicy.load(run).export_model(tmp_path / "clone.pt2").is_file()


def test_unusable_sources_are_named(train):
    stored = foreign(gym.make("Pendulum-v1"))
    with pytest.raises(UserError, match="Did you mean theirs-v0"):
        train("loss=bc", "data.source=their-v0")
    with pytest.raises(UserError, match=r"shape \(3,\), but CartPole-v1 has \(4,\)"):
        train("loss=bc", "data.source=theirs-v0", "env.id=CartPole-v1")
    with pytest.raises(UserError, match=r"env\.kwargs"):
        train("loss=bc", "data.source=theirs-v0", "+env.kwargs.nope=1")
    (stored.storage.data_path / "main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(UserError, match="not a whole Minari dataset"):
        train("loss=bc", "data.source=theirs-v0")


class Scaled(gym.RewardWrapper):
    """Does not record its argument."""

    def __init__(self, env, scale=1):
        super().__init__(env)
        self.scale = scale

    def reward(self, reward):
        return self.scale * reward


@pytest.mark.parametrize("by", ["registration", "entry point"])
def test_a_wrapper_that_the_id_brings_is_applied_once(train, monkeypatch, by):
    wrapper = gym.wrappers.FrameStackObservation
    spec = gym.envs.registration.EnvSpec("Stacked-v0", "toys:Const", max_episode_steps=5)
    if by == "registration":
        spec.additional_wrappers = (wrapper.wrapper_spec(stack_size=2, padding_type="reset"),)
    else:
        monkeypatch.setattr("toys.made", lambda: wrapper(Counter(), 2), raising=False)
        spec.entry_point, spec.max_episode_steps = "toys:made", None
    monkeypatch.setitem(gym.registry, "Stacked-v0", spec)
    foreign(gym.wrappers.FlattenObservation(gym.make("Stacked-v0")))
    run = train("loss=bc", "data.source=theirs-v0")
    assert result_of(run)["eval_return_mean"] == (5 if by == "registration" else 3)
    assert len(torchpolicy.load(run).config.env.wrappers) == 1


def test_there_is_no_evaluation_on_a_guess(train, capsys):
    foreign(Scaled(gym.make("CartPole-v1"), 100))
    assert result_of(train("loss=bc", "data.source=theirs-v0"))["eval_return_mean"] is None
    assert "were not recorded" in capsys.readouterr().out


def test_a_killed_recording_leaves_no_dataset(train, tmp_path):
    run = train("loss=a2c", "env.id=toys:Counter-v0")
    process = start("record", run, "--dataset=mine/demo-v0", "--episodes=1000000", cwd=tmp_path)
    try:
        wait_until(lambda: any(tmp_path.glob("datasets/**/*.hdf5")))
    finally:
        process.kill(), process.communicate()
    assert not minari.list_local_datasets()
    assert record(run, "mine/demo-v0").total_episodes == 3


class Briefed(Counter):
    observation_space = gym.spaces.Dict(t=Counter.observation_space, mission=gym.spaces.Text(9))

    def observe(self):
        return {"t": super().observe(), "mission": "go"}


def test_text_entries_are_left_out_of_the_data_and_of_its_env(train, capsys):
    gym.register("Briefed-v0", f"{__name__}:Briefed")
    env, ends = gym.make("Briefed-v0"), {"terminations": [0, 1], "truncations": [0, 0]}
    obs = {"t": np.zeros((3, 1), np.float32), "mission": ["go"] * 3}
    episode = EpisodeBuffer(observations=obs, actions=[0, 1], rewards=[0.0, 0.0], **ends)
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("briefed-v0", [episode], env)
    run = train("loss=bc", "data.source=briefed-v0", "compile=false")
    assert list(torchpolicy.load(run).observation_space) == ["t"]
    assert result_of(run)["eval_return_mean"] > 0
    assert "will not see mission" in "".join(capsys.readouterr())


def test_metadata_of_null_is_refused(train, tmp_path):
    foreign(gym.make("CartPole-v1"))
    (tmp_path / "datasets/theirs-v0/data/metadata.json").write_text("null")
    with pytest.raises(UserError, match="not a whole Minari dataset"):
        train("loss=bc", "data.source=theirs-v0")
