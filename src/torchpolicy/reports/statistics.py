"""Summaries over seeds that one lucky or failed seed cannot carry (Agarwal et al. 2021)."""

from collections.abc import Callable

import numpy as np

RESAMPLES = 2000
Statistic = Callable[[np.ndarray], np.ndarray]  # over the last axis


def mean(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.mean(-1))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Without the lowest and the highest quarter, each rounded down."""
    cut = values.shape[-1] // 4
    return mean(np.sort(values)[..., cut : values.shape[-1] - cut])


def interval(values: np.ndarray, statistic: Statistic) -> np.ndarray:
    """The 95% percentile bootstrap interval, [2, ...]. The same values always give the same."""
    count = values.shape[-1]
    picks = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    return np.quantile(statistic(values[..., picks]), [0.025, 0.975], axis=-1)
