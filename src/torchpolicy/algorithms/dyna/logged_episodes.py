"""What a dataset shows of its env's episodes, so that imagined ones can be made like them."""

from typing import NamedTuple

import numpy as np

from torchpolicy.algorithms.dyna import trials
from torchpolicy.data.dataset import Dataset


class Episodes(NamedTuple):
    number: float
    time_limit: int  # 0 if the data shows none
    start_anywhere: bool  # since their first states are unknown, or too few


def episodes_of(dataset: Dataset, is_ordered: bool) -> Episodes:
    starts, rows = np.flatnonzero(dataset.episode_start), len(dataset)
    lengths = np.diff(starts, append=rows)
    ends = np.zeros(rows, bool) if dataset.terminated is None else dataset.terminated
    if lengths.mean() > trials.LONGEST:  # as a plant's log may be
        return Episodes(rows / trials.LONGEST, 0, True)
    if not is_ordered:  # the number of marks still gives their mean length
        return Episodes(len(starts), 0 if ends.any() else round(lengths.mean()), True)
    # One that stops short of another was cut by the log's end, and not by a time limit.
    longest_cut = lengths[~ends[starts + lengths - 1]].max(initial=0)
    return Episodes(len(starts), int(longest_cut) if longest_cut == lengths.max() else 0, False)
