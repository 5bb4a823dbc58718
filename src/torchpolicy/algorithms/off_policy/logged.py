"""A dataset's steps, in a ring to draw from."""

from collections.abc import Callable

import numpy as np
import torch

from torchpolicy.algorithms.off_policy.scales import Scales
from torchpolicy.data.dataset import Dataset
from torchpolicy.data.transitions import transitions
from torchpolicy.errors import UserError
from torchpolicy.experience.ring import Ring
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Arrays, as_tensors

CHUNK = 4096


def logged_steps(dataset: Dataset, policy: TorchPolicy) -> Arrays:
    steps = transitions(dataset, policy.spaces, needs_rewards=True)
    steps["episode_start"] = steps["previous"] < 0
    if policy.spaces.masked:
        steps = _with_known_next_masks(steps)
    if (limit := policy.config.env.reward_clip) is not None:
        steps["rewards"] = steps["rewards"].clip(-limit, limit)
    return steps


def ring_of(
    steps: Arrays,
    frame: Arrays,
    actions: Arrays,
    scales: Scales | None,
    gamma: float,
    least_reward: Callable[[Arrays], float] = lambda steps: 0.0,
) -> Ring:
    """`frame` and `actions` are one row, of the types to keep. Any `scales` see every step."""
    count = len(steps["rewards"])
    rows = count + Ring.MOST_ROWS_BETWEEN_EPISODES * int(steps["episode_start"].sum())
    ring = Ring("dataset", frame, actions, rows, count)
    for first in range(0, count, CHUNK):
        chunk = {name: x[first : first + CHUNK, None] for name, x in steps.items()}
        ring.add(chunk)
        if scales is not None:
            given = {"gamma": gamma, "least_reward": least_reward(chunk)}
            scales(as_tensors(chunk) | {name: torch.tensor(x) for name, x in given.items()})
    return ring


def _with_known_next_masks(steps: Arrays) -> Arrays:
    """A file's masks are those that were acted on, so an episode's last observation has none."""
    known = ~steps["truncated"]
    if known.sum() < len(known) / 4:
        raise UserError(
            "most steps of the dataset are not followed by their next one, whose action mask "
            "their targets need.\nKeep each episode's steps in order, or put the mask in the "
            "observation."
        )
    steps["episode_start"] |= np.roll(~known, 1)
    return {name: column[known] for name, column in steps.items()}
