"""Which episodes are trained on, and in what order."""

import numpy as np

from torchpolicy.data.dataset import Dataset

BLOCKS = 20  # that stand in for episodes in a file that marks none


def split(dataset: Dataset, validation_ratio: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The episodes for training and for validation, each as rows of (first row, length)."""
    firsts = np.flatnonzero(dataset.episode_start)
    if not dataset.marks_episodes and len(dataset) >= 10 * BLOCKS:
        firsts = np.arange(BLOCKS) * len(dataset) // BLOCKS
    episodes = np.stack([firsts, np.diff(firsts, append=len(dataset))], axis=1)
    held = max(round(validation_ratio * len(episodes)), int(validation_ratio > 0))
    held = min(held, len(episodes) - 1)
    is_held = np.random.default_rng(seed).permutation(len(episodes)) < held
    return episodes[~is_held], episodes[is_held]


def epochs_for(updates: int, updates_per_epoch: int) -> int:
    """Enough for about so many `updates`, and neither very few nor very many."""
    return min(max(-(-updates // updates_per_epoch), 5), 1000)


def rows_of(episodes: np.ndarray) -> np.ndarray:
    firsts, lengths = episodes.T
    rows: np.ndarray = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    rows += np.arange(len(rows))
    return rows


def windows(episodes: np.ndarray, lanes: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    """An epoch for a recurrent model, as row indices [windows, lanes, steps].

    The shuffled episodes form a ring. Each lane enters it at an episode's start and goes on from
    one window to the next, so a carried state is always the true one, and nothing is padded.
    """
    shuffled = rng.permutation(episodes)
    ring, starts = rows_of(shuffled), np.cumsum(shuffled[:, 1]) - shuffled[:, 1]
    entries = starts[np.searchsorted(starts, np.arange(lanes) * len(ring) / lanes, "right") - 1]
    count = -(-len(ring) // (lanes * steps))
    rows: np.ndarray = ring[(entries[:, None] + np.arange(count * steps)) % len(ring)]
    return rows.reshape(lanes, count, steps).swapaxes(0, 1)
