import io
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from helpers import prepared, same
from hypothesis import given
from hypothesis import strategies as st

from torchpolicy import UserError
from torchpolicy.data.npz_format import read_npz
from torchpolicy.data.settings import Reading

OBS = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
ACTIONS, ENDS = np.arange(12) % 2, np.arange(12) % 4 == 3
CLEAN = {"observations": OBS, "actions": ACTIONS, "terminals": ENDS}
WITH_FINALS = np.concatenate([OBS.reshape(3, 4, 4), np.full((3, 1, 4), 99, np.float32)], axis=1)
BY_ENV = OBS.reshape(3, 4, 4).swapaxes(0, 1)
OBJECTS = np.array([{"a": 1}] * 12)
VARIANTS = {
    "float64": CLEAN | {"observations": OBS.astype(np.float64)},
    "big-endian": CLEAN | {"observations": OBS.astype(">f4")},
    "fortran": CLEAN | {"observations": np.asfortranarray(OBS)},
    "float actions": CLEAN | {"actions": ACTIONS.astype(np.float32)},
    "bool actions": CLEAN | {"actions": ACTIONS.astype(bool)},
    "columns": CLEAN | {"actions": ACTIONS[:, None] * 1.0, "terminals": ENDS[:, None] * 1.0},
    "other names": {"obs": OBS, "acts": ACTIONS, "dones": ENDS},
    "timeouts": CLEAN | {"terminals": ENDS & (np.arange(12) < 5), "timeouts": ENDS},
    "episode starts": {"obs": OBS, "actions": ACTIONS, "episode_starts": np.roll(ENDS, 1)},
    "unfinished": CLEAN | {"terminals": ENDS & (np.arange(12) < 11)},
    "extra arrays": CLEAN | {"next_observations": OBS[:5], "infos": OBJECTS, "infos/qpos": OBS},
    "T+1 in each episode": CLEAN | {"observations": WITH_FINALS.reshape(15, 4)},
    "T+1 in all": CLEAN | {"observations": np.concatenate([OBS, OBS[:1]])},
    "an axis of one": CLEAN | {"observations": OBS[:, None]},
    "episode_index": {"obs": OBS, "acts": ACTIONS, "episode_index": np.arange(12) // 4 + 7},
    "next.done": {"obs": OBS, "acts": ACTIONS, "next.done": ENDS},
    "no rewards": CLEAN | {"rewards": np.zeros(0)},
    "imitation": {
        "obs": WITH_FINALS.reshape(15, 4),
        "acts": ACTIONS,
        "infos": OBJECTS,
        "indices": [4, 8],
        "terminal": [True, False, True],
    },
    "envs in turn": {
        "obs": BY_ENV.reshape(12, 4),
        "acts": ACTIONS.reshape(3, 4).T.ravel(),
        "episode": np.tile(["b", "a", "c"], 4),
    },
    "steps, envs": {"obs": BY_ENV, "acts": ACTIONS.reshape(3, 4).T, "dones": ENDS.reshape(3, 4).T},
    "episode axis": {"obs": WITH_FINALS, "acts": ACTIONS.reshape(3, 4), "rews": np.ones((3, 4))},
}


@pytest.mark.parametrize("env", [[], ["env.id=CartPole-v1"]], ids=["no env", "env"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them_load_as_the_clean_one(save, variant, env):
    result = prepared(save(**VARIANTS[variant]), *env)
    dataset = result.dataset
    assert result.spaces.action == spaces.Discrete(2)
    assert np.array_equal(dataset.observations[""].reshape(12, 4), OBS)
    assert same(dataset.actions, {"": ACTIONS})
    assert (dataset.observations[""].dtype, dataset.actions[""].dtype) == (np.float32, np.int64)
    assert np.flatnonzero(dataset.episode_start).tolist() == [0, 4, 8]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_pairs_never_shift_or_cross_episodes(tmp_path_factory, lengths, finals, last_marked):
    steps = [100 * episode + np.arange(length) for episode, length in enumerate(lengths)]
    obs = [np.append(each, -1) if finals else each for each in steps]
    ends = np.concatenate([each == each[-1] for each in steps])
    ends[-1] = last_marked
    path = tmp_path_factory.mktemp("pairs") / "data.npz"
    np.savez_compressed(path, obs=np.concatenate(obs), acts=np.concatenate(steps), dones=ends)
    dataset = read_npz(path, Reading())
    assert dataset.observations[""].tolist() == dataset.actions[""].tolist()
    assert dataset.episode_start.tolist() == (np.concatenate(steps) % 100 == 0).tolist()


def changed(array, row, value):
    array = array.astype(float)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": OBS[:, :3]}, r"observations have shape \(3,\), but CartPole-v1 has \(4,"),
        ({"observations": OBS[:10]}, "observations has 10 rows for 12 actions in 3 episodes"),
        ({"observations": changed(OBS, 5, np.nan)}, r"observations holds NaN in row 5 \(episode 1"),
        ({"observations": changed(OBS, 2, 1e300)}, "observations holds 1e.300 in row 2"),
        ({"observations": OBJECTS}, "observations is an array of pickled objects"),
        ({"observations": OBS.astype(str)}, "observations must hold rows of numbers"),
        ({"actions": changed(ACTIONS, 7, 2)}, r"actions holds 2\.0 in row 7"),
        ({"actions": changed(ACTIONS, 3, 0.5)}, r"actions holds 0\.5 in row 3"),
        ({"actions": np.eye(2)[ACTIONS]}, r"actions have shape \(2,\)"),
        ({"actions": None}, "no array named actions"),
        ({"terminals": ENDS[:5]}, r"terminals has shape \(5,\)"),
        ({"terminals": changed(ENDS, 4, np.nan)}, "terminals holds nan in row 4"),
        ({"observations": OBS[:0], "actions": ACTIONS[:0], "terminals": ENDS[:0]}, "is empty"),
    ],
)
def test_faults_are_named_by_array_and_row(save, change, message):
    arrays = {name: array for name, array in (CLEAN | change).items() if array is not None}
    with pytest.raises(UserError, match=message):
        prepared(save(**arrays), "env.id=CartPole-v1")


def test_actions_past_their_bounds_are_clipped_and_counted(save, caplog):
    result = prepared(save(obs=OBS[:4, :3], acts=[2.0, 3.0, 0.5, -2.5]), "env.id=Pendulum-v1")
    assert result.dataset.actions[""].ravel().tolist() == [2, 2, 0.5, -2]
    assert "Clipped 2 of 4 acts" in caplog.text


@pytest.mark.parametrize(
    ("actions", "message"),
    [([20, 35, 1.5], "from 1.5 to 35, mostly far outside"), ([0, -9999, 0], "-9999 in row 1")],
)
def test_actions_in_other_units_are_refused(save, actions, message):
    with pytest.raises(UserError, match=message):
        prepared(save(obs=OBS[:3, :3], acts=actions), "env.id=Pendulum-v1")


def test_steps_of_several_envs_keep_to_their_own_episodes(save):
    ends = np.zeros((6, 2), bool)
    ends[2, 0] = ends[3, 1] = True
    steps = np.arange(6)[:, None] + [0, 100]
    dataset = prepared(save(obs=steps[..., None] / 1, acts=steps + 0.5, dones=ends)).dataset
    assert dataset.observations[""].ravel().tolist() == [*range(6), *range(100, 106)]
    assert (dataset.actions[""] - 0.5 == dataset.observations[""]).all()
    assert np.flatnonzero(dataset.episode_start).tolist() == [0, 3, 6, 10]


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
@pytest.mark.parametrize("steps_first", [True, False])
def test_the_axis_of_steps_is_the_one_along_which_observations_go_on(save, shape, steps_first):
    steps = np.arange(shape[0])[:, None] + 100 * np.arange(shape[1])
    arrays = {"obs": steps[..., None] / 1, "acts": steps / 2, "dones": np.isin(steps, [101, 200])}
    saved = {k: x if steps_first else x.swapaxes(0, 1) for k, x in arrays.items()}
    assert prepared(save(**saved)).dataset.observations[""].ravel().tolist() == sorted(steps.flat)


def test_a_mixture_leaves_discrete_actions_beside_continuous_ones_discrete(save):
    source = save(**{"obs": OBS, "acts.gear": ACTIONS, "acts.pedal": OBS[:, 0]})
    assert prepared(source, "model.components=2").spaces.action["gear"] == spaces.Discrete(2)


def test_imitations_longest_episodes_are_taken_to_have_met_the_time_limit(save):
    source = save(obs=OBS[:11], acts=ACTIONS[:8], indices=[3, 5], terminal=[True] * 3)
    assert np.flatnonzero(prepared(source).dataset.terminated).tolist() == [4]


@pytest.mark.parametrize("rows", [1000, 10**13])
def test_a_header_that_overstates_its_size_is_refused(tmp_path, rows):
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 4)}
    np.lib.format.write_array_header_1_0(array := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as file:
        for name in ("obs.npy", "acts.npy"):
            file.writestr(name, array.getvalue() + bytes(64))
    with pytest.raises(UserError, match="obs is damaged"):
        prepared(f"data.source={tmp_path}/d.npz")


@pytest.mark.parametrize("size", [0, 40, 500])
def test_a_broken_file_is_refused(save, size):
    override = save(**CLEAN)
    with open(override.partition("=")[2], "r+b") as file:
        file.truncate(size)
    with pytest.raises(UserError, match=r"not a whole \.npz file"):
        prepared(override)


def test_an_ambiguous_episode_axis_is_refused_unless_the_env_settles_it(save):
    source = save(obs=OBS.reshape(3, 4, 4), acts=ACTIONS.reshape(3, 4))
    with pytest.raises(UserError, match="could be"):
        prepared(source)
    assert len(prepared(source, "env.id=CartPole-v1").dataset) == 12


def test_stacked_episodes_are_not_misread(save):
    stacked = {"obs": OBS.reshape(3, 4, 4), "acts": ACTIONS.reshape(3, 4)}
    for arrays in (stacked | {"rewards": np.ones(3)}, stacked | {"obs": stacked["acts"]}):
        with pytest.raises(UserError, match="could be"):
            prepared(save(**arrays))
    with pytest.raises(UserError, match="padded"):
        prepared(save(**stacked, dones=np.tile([0, 1, 1, 1], (3, 1))))


def test_spaces_are_inferred_with_no_env(save):
    arrays = {"obs.arm.angle": OBS, "obs/cell": ACTIONS + 3, "acts": np.linspace(300, 500, 12)}
    result = prepared(save(**arrays)).spaces
    arm = spaces.Dict(angle=spaces.Box(-np.inf, np.inf, (4,)))
    assert result.observation == spaces.Dict(arm=arm, cell=spaces.Discrete(5))
    assert result.action == spaces.Box(300, 500, (1,))
    assert prepared(save(**CLEAN), "data.actions=continuous").spaces.action.shape == (1,)
