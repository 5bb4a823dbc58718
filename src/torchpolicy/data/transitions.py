"""A dataset as the columns of its steps."""

import logging

import numpy as np

from torchpolicy.data.dataset import Dataset
from torchpolicy.errors import UserError
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Spaces
from torchpolicy.spaces.masks import MASK, MaskLayout

log = logging.getLogger(__name__)


def columns_of(dataset: Dataset, env: Spaces) -> Arrays:
    """Where `known` is false, the file has no next observation, and the last one stands in."""
    starts, count = dataset.episode_start, len(dataset)
    ended = np.roll(starts, -1)
    rows = {f"obs{key}": array for key, array in dataset.observations.items()}
    if env.masked and dataset.masks is not None:
        rows[MASK] = MaskLayout(env.observation, env.action).flatten(dataset.masks, count)
    following = np.arange(count) + ~ended
    rows |= {NEXT + name: array[following] for name, array in rows.items()}
    for key, array in (dataset.final_observations or {}).items():
        rows[f"{NEXT}obs{key}"][ended] = array
    known = ~ended | (dataset.final_observations is not None)
    # With these the rows may be in any order. A row goes on only where the next one starts from it.
    for key, array in (dataset.next_observations or {}).items():
        ended = ended | (array != rows[f"{NEXT}obs{key}"]).reshape(count, -1).any(axis=1)
        rows[f"{NEXT}obs{key}"], known = array, np.ones(count, bool)
    terminated = np.zeros(count, bool) if dataset.terminated is None else dataset.terminated
    rows |= {f"action{key}": array for key, array in dataset.actions.items()}
    return rows | {
        "rewards": np.zeros(count, np.float32) if dataset.rewards is None else dataset.rewards,
        "terminated": terminated,
        "truncated": ended & ~terminated,
        "episode_start": starts,
        "known": known,
    }


def transitions(dataset: Dataset, env: Spaces, needs_rewards: bool) -> Arrays:
    """For a replay: only the steps whose outcome the file gives."""
    _check(dataset, env, needs_rewards)
    rows = columns_of(dataset, env)
    ended = rows["terminated"] | rows["truncated"]
    unsure = np.roll(dataset.episode_start, -1) & (dataset.terminated is None)  # how it ended
    useful = rows["terminated"] | (rows["known"] & ~unsure)
    if not useful.any():
        raise UserError("no step of the dataset is followed by an observation. Add those.")
    follows = np.roll(useful & ~ended, 1)[useful]
    rows = {name: array[useful] for name, array in rows.items()}
    rows["episode_start"][0] = True
    return rows | {"previous": np.where(follows, np.arange(len(follows)) - 1, -1)}


def _check(dataset: Dataset, env: Spaces, needs_rewards: bool) -> None:
    if needs_rewards and dataset.rewards is None:
        raise UserError(
            "the dataset has no rewards, which this loss learns from.\nAdd a rewards array or "
            "data.columns.rewards; or for DYNA, use loss.predict_reward=false with "
            "loss.reward_function."
        )
    has_pairs = dataset.next_observations is not None and dataset.terminated is not None
    if not dataset.marks_episodes and not has_pairs:
        raise UserError(
            "the dataset does not mark where episodes end, so a reset would be learned as a step."
            "\nAdd terminals and timeouts arrays; for one long episode, set the last timeout to 1. "
            "For a table, give data.columns.episode."
        )
    if dataset.unclear_endings:
        raise UserError(
            f"the dataset's {dataset.unclear_endings} may mark time limits as well as "
            "terminations, and learning must tell them apart.\n"
            "Add a timeouts array, or name it terminals if it marks no time limit. For a table, "
            "give it as data.columns.terminals or data.columns.timeouts."
        )
    lengths = np.diff(np.flatnonzero(dataset.episode_start))  # the last may be unfinished
    if dataset.terminated is None and len(np.unique(lengths)) > 1:
        log.warning(
            "The episodes differ in length, but the dataset does not say how they ended, so none "
            "counts as terminated. If some did, add terminals, or give data.columns.terminals."
        )
    if env.masked and dataset.masks is None:
        raise UserError(
            "the env gives action masks, but the dataset has none.\n"
            "Add an action_mask array, or set env.action_masks=false."
        )
