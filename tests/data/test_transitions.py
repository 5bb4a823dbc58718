import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from torchpolicy import UserError
from torchpolicy.data import conforming
from torchpolicy.data.npz_format import read_npz
from torchpolicy.data.settings import Reading
from torchpolicy.data.transitions import transitions
from torchpolicy.experience.replay import Replay
from torchpolicy.spaces.leaves import Spaces

ENV = Spaces(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2))
# Two episodes of two steps: 0, 1, 2 terminates, and 10, 11, 12 is cut.
STEPS = {"observations": [0.0, 1, 10, 11], "actions": [0, 1, 0, 1], "rewards": [1.0, 2, 3, 4]}
ENDS = {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1]}


def read(tmp_path, **arrays):
    np.savez(tmp_path / "d.npz", **{k: x for k, x in (STEPS | arrays).items() if x is not None})
    dataset = read_npz(tmp_path / "d.npz", Reading(ENV.observation, outcomes=True))
    conforming.conform(dataset, ENV)
    return transitions(dataset, ENV, needs_rewards=True)


@pytest.mark.parametrize(
    "arrays",
    [
        ENDS | {"observations": [0.0, 1, 2, 10, 11, 12]},
        ENDS | {"next_observations": [1.0, 2, 11, 12]},
        {"next_obs": [1.0, 2, 11, 12], "dones": [0, 1, 0, 1], "timeouts": [0, 0, 0, 1]},
    ],
)
def test_every_way_of_saving_the_last_observations_gives_the_same_rows(tmp_path, arrays):
    rows = read(tmp_path, **arrays)
    assert rows["obs"].ravel().tolist() == [0, 1, 10, 11]
    assert rows["next_obs"].ravel().tolist() == [1, 2, 11, 12]
    assert rows["terminated"].tolist() == [False, True, False, False]
    assert rows["previous"].tolist() == [-1, 0, -1, 2]
    assert rows["known"].all()


def test_shuffled_steps_keep_their_own_next_observations(tmp_path):
    rows = read(tmp_path, next_obs=[1.0, 7, 8, 9], terminals=[0, 0, 0, 0])
    assert rows["next_obs"].ravel().tolist() == [1, 7, 8, 9]
    assert rows["previous"].tolist() == [-1, 0, -1, -1]


def test_without_last_observations_no_step_crosses_episodes(tmp_path):
    rows = read(tmp_path, **ENDS)
    assert rows["obs"].ravel().tolist() == [0, 1, 10]
    assert rows["next_obs"][rows["known"]].ravel().tolist() == [1, 11]
    assert rows["terminated"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "does not mark where episodes end"),
        (ENDS | {"rewards": None}, "has no rewards"),
        ({"dones": [0, 1, 0, 1]}, "dones may mark time limits"),
        (ENDS | {"next_obs": [1.0, 2]}, "next_obs must be shaped like observations"),
        (ENDS | {"next_obs": [1.0, 2, 11, np.nan]}, "next observations holds NaN in row 3"),
    ],
)
def test_a_dataset_that_would_teach_wrong_dynamics_is_refused(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, **arrays)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0.05, 1))
def test_a_held_out_row_stays_held_out(sizes, ratio):
    replay, before = Replay(ENV, sum(sizes), ratio, seed=0), []
    for size in sizes:
        replay.add({"terminated": np.zeros(size, bool)})
        flags = replay.rows(slice(None))["held_out"].tolist()
        assert flags[: len(before)] == before
        assert not flags[0]  # so there is always a row to train on
        before = flags


def test_the_ratio_splits_the_rows_but_spares_the_first_endings():
    replay = Replay(ENV, 4000, 0.75, seed=0)
    replay.add({"terminated": np.arange(4000) < 10})
    assert len(replay.where("held_out")) == pytest.approx(1000, abs=100)
    assert replay.where("held_out").min() >= 10


def test_a_replay_past_the_limit_is_refused():
    with pytest.raises(UserError, match="over 16 GiB"):
        Replay(ENV, 10**10, 1, seed=0)
