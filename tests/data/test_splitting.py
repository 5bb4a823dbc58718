import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchpolicy.data import splitting
from torchpolicy.data.dataset import Dataset

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=12)


def starts_of(lengths):
    return np.concatenate([np.arange(length) == 0 for length in lengths])


@given(LENGTHS, st.floats(0, 0.99), st.integers(0, 99))
def test_validation_takes_whole_episodes(lengths, ratio, seed):
    episode_of = np.repeat(np.arange(len(lengths)), lengths)
    parts = splitting.split(Dataset({}, {}, starts_of(lengths)), ratio, seed)
    training, validation = map(splitting.rows_of, parts)
    assert sorted([*training, *validation]) == list(range(sum(lengths)))
    assert not set(episode_of[training]) & set(episode_of[validation])
    assert len(training) > 0
    assert (len(validation) > 0) == (ratio > 0 and len(lengths) > 1)


@given(LENGTHS, st.integers(1, 4), st.integers(1, 8))
def test_a_lane_starts_with_an_episode_and_never_jumps_inside_one(lengths, lanes, steps):
    starts = starts_of(lengths)
    episodes, _ = splitting.split(Dataset({}, {}, starts), 0, 0)
    windows = splitting.windows(episodes, lanes, steps, np.random.default_rng(0))
    for lane in np.concatenate(windows, axis=1):
        assert starts[lane[0]]
        assert ((np.diff(lane) == 1) | starts[lane[1:]]).all()
