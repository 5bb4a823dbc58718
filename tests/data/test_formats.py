"""One dataset, in every format."""

import json
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from gymnasium import spaces
from helpers import prepared, same, weights
from pyarrow import csv, parquet

from torchpolicy import UserError
from torchpolicy.data.transitions import transitions

RNG = np.random.default_rng(0)
LENGTHS = np.array([5, 3, 5, 4, 2, 5, 3, 3, 4, 5, 2, 4])  # more than ten, for the order of names
EPISODE, LASTS = np.arange(12).repeat(LENGTHS), LENGTHS.cumsum() - 1
OBS, ACTIONS = (RNG.uniform(-1, 1, (len(EPISODE), n)).astype(np.float32) for n in (3, 1))
REWARDS, DONES = OBS[:, 0] / 3, np.isin(np.arange(len(EPISODE)), LASTS)
TERMINALS = DONES & (LENGTHS[EPISODE] < 5)
FLAT = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS, "terminals": TERMINALS}
FLAT["timeouts"] = DONES & ~TERMINALS
COLUMNS = "data.columns.observations=[x,y,z]", "data.columns.actions=u"
TABLE = pa.table(
    dict(zip("xyzu", [*OBS.T, *ACTIONS.T], strict=True))
    | {"reward": REWARDS, "terminated": TERMINALS, "episode": EPISODE}
)


def episodes(arrays):
    return enumerate({k: x[n == EPISODE] for k, x in arrays.items()} for n in range(12))


def npz(path):
    with path.open("wb") as file:
        np.savez(file, **FLAT)


def imitation(path):
    obs = np.insert(OBS, LASTS + 1, 9, axis=0)
    with path.open("wb") as file:
        np.savez(
            file, obs=obs, acts=ACTIONS, rews=REWARDS, indices=LASTS[:-1] + 1, terminal=[1] * 12
        )


def d4rl(path):
    with h5py.File(path, "w") as file:
        file.update(FLAT | {"infos/action": OBS, "metadata/algorithm": "SAC"})


def robomimic(path, entries=None):
    arrays = {"actions": ACTIONS, "rewards": REWARDS, "dones": DONES * 1, "states": OBS * 7}
    with h5py.File(path, "w") as file:
        file["mask/train"] = np.array([b"demo_0"])
        for number, episode in episodes(arrays | (entries or {"obs/state": OBS})):
            file.create_group(f"data/demo_{number}").update(episode)


def csv_file(path):
    csv.write_csv(TABLE, path)
    return COLUMNS


def parquet_file(path):
    parquet.write_table(TABLE, path, row_group_size=7)
    return COLUMNS


def npz_folder(path):
    path.mkdir()
    (path / "._episode_0.npz").write_text("left by macOS")
    for number, episode in episodes(FLAT):
        np.savez(path / f"episode_{number}.npz", **episode)


def csv_folder(path):
    path.mkdir()
    for number in range(12):
        csv.write_csv(TABLE.filter(number == EPISODE).drop(["episode"]), path / f"{number}.csv")
    return COLUMNS


def lerobot(path, episodes_a_file=1, dones=DONES):
    features = {"observation.state": {}, "observation.images.top": {"dtype": "video"}}
    for folder in ("meta", "data/chunk-000"):
        (path / folder).mkdir(parents=True)
    (path / "meta/info.json").write_text(json.dumps({"features": features}))
    columns = {"observation.state": pa.array(list(OBS), pa.list_(pa.float32(), 3))}
    columns |= {"action": list(ACTIONS), "episode_index": EPISODE}
    table = pa.table(columns | {"next.reward": REWARDS, "next.done": dones})
    for number in range(12 // episodes_a_file):
        part = table.filter(EPISODE // episodes_a_file == number)
        parquet.write_table(part, path / f"data/chunk-000/file-{number:03}.parquet")


def lerobot_3(path):
    lerobot(path, episodes_a_file=6)


FORMATS = [imitation, d4rl, robomimic, csv_file, parquet_file, npz_folder, csv_folder]
FORMATS += [lerobot, lerobot_3]


def written(write, folder):
    path = folder / f"{write.__name__}_[1]"
    return f"data.source='{path}'", *(write(path) or ())


@pytest.mark.parametrize("env", [[], ["env.id=Pendulum-v1"]], ids=["no env", "env"])
def test_every_format_gives_the_same_clone(train, tmp_path, env):
    options = "loss=bc", "compile=false", "eval.episodes=0", *env
    expected = weights(train(*options, *written(npz, tmp_path)))
    for write in FORMATS:
        assert same(weights(train(*options, *written(write, tmp_path))), expected), write.__name__


@pytest.mark.parametrize("write", FORMATS)
def test_every_format_gives_the_rewards_and_tells_terminations_from_time_limits(tmp_path, write):
    found = prepared("loss=iql", *written(write, tmp_path))
    steps = transitions(found.dataset, found.spaces, needs_rewards=True)
    known = ~FLAT["timeouts"] | (write is imitation)  # which keeps each last observation
    assert steps["rewards"].tolist() == REWARDS[known].tolist()
    assert steps["terminated"].tolist() == TERMINALS[known].tolist()
    goes_on = ~DONES[known]
    assert (steps["next_obs"][goes_on] == np.roll(OBS, -1, 0)[known][goes_on]).all()


@pytest.mark.parametrize(
    "loss",
    [
        "loss=sac total_steps=20",
        "loss=dyna total_steps=2 dynamics.updates=1 imagination.iterations=0",
    ],
)
def test_a_table_serves_the_losses_that_take_real_steps(train, tmp_path, loss):
    options = *loss.split(), "env.id=Pendulum-v1", "compile=false", "eval.episodes=0"
    first, second = (train(*options, *written(write, tmp_path)) for write in (npz, csv_file))
    assert same(weights(first), weights(second))


def test_robomimics_entries_are_a_dict_unless_some_are_chosen(tmp_path):
    robomimic(tmp_path / "d.hdf5", {"obs/hand": OBS[:, :2], "obs/cube": OBS[:, 2:], "obs/z": OBS})
    source = f"data.source={tmp_path}/d.hdf5"
    assert list(prepared(source).spaces.observation) == ["cube", "hand", "z"]
    chosen = prepared(source, "data.columns.observations=[hand,cube]").dataset
    assert same(chosen.observations, {"": OBS})
    with pytest.raises(UserError, match="no observation named arm; it has cube, hand, z"):
        prepared(source, "data.columns.observations=[arm]")


def test_a_table_can_fill_the_entries_of_a_dict(tmp_path):
    source, *_ = written(csv_file, tmp_path)
    found = prepared(source, "data.columns.observations={a:[x,y],b:z}", "data.columns.actions=u")
    assert found.spaces.observation["a"] == spaces.Box(-np.inf, np.inf, (2,))
    assert same(found.dataset.observations, {".a": OBS[:, :2], ".b": OBS[:, 2:]})


def test_a_flag_that_stays_through_the_last_steps_starts_no_episode(tmp_path):
    lerobot(tmp_path / "d", dones=DONES | np.roll(DONES, -1))
    dataset = prepared(f"data.source={tmp_path}/d").dataset
    assert dataset.episode_start.tolist() == np.roll(DONES, 1).tolist()
    assert not dataset.terminated[LENGTHS[EPISODE] == 5].any()


def test_lerobot_says_that_video_is_not_read(tmp_path, caplog):
    prepared(*written(lerobot, tmp_path))
    assert "will not see observation.images.top. Video" in caplog.text


def test_hdf5_reads_no_other_file(tmp_path):
    OBS.tofile(tmp_path / "secret")
    d4rl(tmp_path / "other.hdf5")
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("obs", OBS.shape, "f4", external=[(tmp_path / "secret", 0, OBS.nbytes)])
        file["actions"] = ACTIONS
    with h5py.File(tmp_path / "b.hdf5", "w") as file:
        file.update(obs=h5py.ExternalLink(tmp_path / "other.hdf5", "observations"), actions=ACTIONS)
    for name, message in (("a", "is kept in another file"), ("b", "no array named observations")):
        with pytest.raises(UserError, match=message):
            prepared(f"data.source={tmp_path}/{name}.hdf5")


def test_a_dataset_past_the_limit_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        for name in ("obs", "actions"):
            file.create_dataset(name, (10**10, 4), "f4", chunks=(1000, 4))
    with pytest.raises(UserError, match="the limit is 64"):
        prepared(f"data.source={tmp_path}/d.hdf5")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(FLAT)), "is a pickle, which is never loaded"),
        (lambda path: torch.save({"obs": OBS}, path), "is a pickle"),
        (lambda path: path.write_text("a,b", "utf-16"), "is not UTF-8 text"),
        (lambda path: path.mkdir(), "holds no .npz"),
    ],
)
def test_other_things_are_refused_as_what_they_are(tmp_path, write, message):
    write(tmp_path / "d")
    with pytest.raises(UserError, match=message):
        prepared(f"data.source={tmp_path}/d")


@pytest.mark.parametrize("write", [d4rl, parquet_file])
def test_a_file_that_was_cut_short_is_refused(tmp_path, write):
    overrides = written(write, tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(UserError, match="is not a whole"):
        prepared(*overrides)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observations": OBS[:, :2]}, r"observations is of shape \(2,\) in .*_3.npz, but of"),
        ({"observations": OBS * np.nan}, r"NaN in row 0 of .*episode_3.npz"),
        ({"terminals": DONES[:2]}, r"episode_3.npz, terminals has shape"),
    ],
)
def test_a_fault_in_a_folder_names_its_file(tmp_path, arrays, message):
    npz_folder(tmp_path / "d")
    np.savez(tmp_path / "d/episode_3.npz", **FLAT | arrays)
    with pytest.raises(UserError, match=message):
        prepared(f"data.source={tmp_path}/d")


def test_columns_are_refused_where_they_have_no_effect(tmp_path):
    with pytest.raises(UserError, match=r"data.columns.observations has no effect on a \.npz"):
        prepared(*written(npz, tmp_path), *COLUMNS)
