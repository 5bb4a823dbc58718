"""Statistics: gathered cheaply on the hot path, and averaged when the run logs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np

from torchpolicy.envs.base import Episode

Totals = dict[str, tuple[float, int]]  # by tag: a sum and a count
_EPISODE = ("episode/return", "episode/length")


class Tally:
    """Rows of values under their tags, kept until the next log."""

    def __init__(self) -> None:
        self.rows: defaultdict[tuple[str, ...], list[Sequence[float]]] = defaultdict(list)

    def add(self, tags: tuple[str, ...], values: Sequence[float]) -> None:
        self.rows[tags].append(values)

    def add_each(self, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.add((tag,), (value,))

    def add_episodes(self, episodes: Iterable[Episode], info_keys: list[str]) -> None:
        for episode in episodes:
            self.add(_EPISODE, (episode.total_reward, episode.length))
            for key in info_keys:
                if isinstance(value := episode.info.get(key), Real | np.bool_):
                    self.add((f"episode/{key}",), (float(value),))

    def add_episode_totals(self, returns: list[float], lengths: list[int]) -> None:
        if returns:
            self.rows[_EPISODE] += zip(returns, lengths, strict=True)

    def take(self) -> Totals:
        """Empties the tally into each tag's sum and count, which is what A3C workers send."""
        totals: Totals = {}
        for tags, rows in self.rows.items():
            sums = np.array(rows, np.float64).sum(axis=0).tolist()
            for tag, total in zip(tags, sums, strict=True):
                earlier, count = totals.get(tag, (0.0, 0))
                totals[tag] = earlier + total, count + len(rows)
        self.rows.clear()
        return totals


def means(totals: Iterable[Totals]) -> dict[str, float]:
    sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for each in totals:
        for tag, pair in each.items():
            sums[tag] += pair
    return {tag: float(total / count) for tag, (total, count) in sums.items()}
