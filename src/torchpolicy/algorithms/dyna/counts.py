"""A model of a finite world that is its counts, and the exact plans that it allows."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from torchpolicy.experience.replay import Replay
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, Tensors, as_tensors, categories
from torchpolicy.spaces.masks import MASK, MaskLayout

MOST_ACTIONS = 1024
DOUBT = 0.3  # of the rewards' range: how far off a step's worth may be after one try
HIGHEST_GAMMA = 0.9999


def count_values(leaves: Leaves) -> float:
    """How many values a space has."""
    count = 1.0
    for leaf in leaves.values():
        if leaf.is_box and leaf.dtype.kind == "f":
            return math.inf
        sizes = leaf.space.high - leaf.space.low.astype(float) + 1 if leaf.is_box else None
        count *= math.prod(map(float, (categories(leaf.space)[0] if sizes is None else sizes).flat))
    return count


class NumberedActions:
    """Every action of a finite space, by number."""

    def __init__(self, env: Spaces) -> None:
        self.leaves = leaves = Leaves("action", env.action)
        counts, starts = zip(*(categories(leaf.space) for leaf in leaves.values()), strict=True)
        self._counts, self._starts = np.concatenate(counts), np.concatenate(starts)
        digits = np.indices(self._counts.tolist()).reshape(len(self._counts), -1).T
        self.size, self._flags = len(digits), digits + self._counts.cumsum() - self._counts
        parts = np.split(digits + self._starts, np.cumsum([*map(len, counts)])[:-1], axis=1)
        self._actions = {
            name: part.reshape(-1, *leaf.shape).astype(leaf.dtype)
            for (name, leaf), part in zip(leaves.items(), parts, strict=True)
        }
        self._masks = [MASK] if env.masked else MaskLayout(*env[:2]).observed

    def numbers(self, rows: Mapping[str, np.ndarray]) -> np.ndarray:
        digits = _side_by_side([rows[name] for name in self.leaves]).astype(int) - self._starts
        return np.ravel_multi_index(tuple(digits.T), self._counts.tolist())

    def actions(self, numbers: np.ndarray) -> Arrays:
        return {name: table[numbers] for name, table in self._actions.items()}

    def legal(self, rows: Mapping[str, np.ndarray], obeys_masks: bool) -> np.ndarray:
        """[B, size]."""
        if not (self._masks and obeys_masks):
            return np.ones((len(next(iter(rows.values()))), self.size), bool)
        flags = _side_by_side([rows[name] for name in self._masks]).astype(bool)
        return np.asarray(flags[:, self._flags].all(2))


class CountModel:
    """States are numbered as they are met. A pair is a state and an action, as one number."""

    device = torch.device("cpu")

    def __init__(self, env: Spaces, replay: Replay, obeys_masks: bool) -> None:
        self.choices, self._replay, self._obeys_masks = NumberedActions(env), replay, obeys_masks
        self._obs = Leaves("obs", env.observation)
        self._numbers: dict[bytes, int] = {}
        self._rows: dict[int, list[int]] = {}  # of the replay, by pair
        self._edges: dict[tuple[int, int], int] = {}  # by pair and next state: a place in `_counts`
        self._counts = np.zeros((0, 3), int)  # the pair, the next state, and how often
        self.tries, self._totals = np.zeros((2, 0, self.choices.size))  # of steps, of rewards
        self._legal = np.zeros((0, self.choices.size), bool)
        self.examples = np.zeros(0, int)  # each state's first row, or -1 if none acts in it
        self.observed, self._lowest, self._highest = 0, 0.0, 0.0

    @property
    def size(self) -> int:
        return len(self._numbers)

    def _keys(self, rows: Mapping[str, np.ndarray], prefix: str = "") -> list[bytes]:
        # Adding 0 turns -0.0 into 0.0.
        leaves = [
            (rows[prefix + name] + 0).reshape(len(rows[prefix + name]), -1) for name in self._obs
        ]
        return [b"".join(part.tobytes() for part in parts) for parts in zip(*leaves, strict=True)]

    def states(self, rows: Mapping[str, np.ndarray]) -> np.ndarray:
        """-1 for one that has not been met."""
        return np.array([self._numbers.get(key, -1) for key in self._keys(rows)])

    def update(self, reward_clip: float = math.inf) -> bool:
        """Counts the replay's new rows. True if some pair's tries have doubled."""
        first, self.observed = self.observed, self._replay.size
        if first == self.observed:
            return False
        rows = self._replay.rows(slice(first, None))
        numbers = self._numbers
        width = self.choices.size
        met = zip(self._keys(rows), self._keys(rows, NEXT), rows["terminated"], strict=True)
        states, following = np.array(
            [
                (
                    numbers.setdefault(key, len(numbers)),
                    -1 if ends else numbers.setdefault(after, len(numbers)),
                )
                for key, after, ends in met
            ]
        ).T
        self.tries, self._totals = (_grown(x, self.size, 0) for x in (self.tries, self._totals))
        self._legal = _grown(self._legal, self.size, True)
        self.examples = _grown(self.examples, self.size, -1)
        new = np.unique(states, return_index=True)[1]
        new = new[self.examples[states[new]] < 0]
        self.examples[states[new]] = first + new
        self._legal[states[new]] = self.choices.legal(rows, self._obeys_masks)[new]

        pairs, rewards = states * width + self.choices.numbers(rows), rows["rewards"]
        rewards, before = rewards.clip(-reward_clip, reward_clip), self.tries.take(pairs)
        np.add.at(self.tries.ravel(), pairs, 1)
        np.add.at(self._totals.ravel(), pairs, rewards)
        self._lowest = min(self._lowest, rewards.min().item())
        self._highest = max(self._highest, rewards.max().item())
        self._counts = _grown(self._counts, len(self._edges) + len(pairs), 0)
        for row, edge in enumerate(zip(pairs.tolist(), following.tolist(), strict=True), first):
            self._rows.setdefault(edge[0], []).append(row)
            if edge[1] >= 0:
                place = self._edges.setdefault(edge, len(self._edges))
                self._counts[place] = *edge, self._counts[place, 2] + 1
        return bool((np.frexp(self.tries.take(pairs))[1] > np.frexp(before)[1]).any())

    def plan(self, gamma: float, optimism: float, values: np.ndarray, sweeps: int) -> np.ndarray:
        """Value iteration from the states' `values`; gives the actions', and -inf if illegal.

        With an `optimism` of 1, a rare pair is worth more than it has paid, and an untried one
        more than any other. At 0 or below an untried one is worth the least; and below 0, a rare
        one less than it has paid.
        """
        gamma, size = min(gamma, HIGHEST_GAMMA), self.size
        tries, legal = self.tries[:size].ravel(), self._legal[:size]
        span, tried = (self._highest - self._lowest) or 1.0, np.maximum(tries, 1)
        rewards = (self._totals[:size].ravel() + optimism * DOUBT * span) / tried
        bound = self._highest if optimism > 0 else self._lowest
        rewards[tries == 0] = (bound + (optimism or -1e-3) * span) / (1 - gamma)
        rewards[~legal.ravel()] = -np.inf
        pairs, following, counts = self._counts[: len(self._edges)].T
        weights, values = gamma * counts / tried[pairs], _grown(values, size, 0.0)[:size]
        for _ in range(sweeps):
            future = np.bincount(pairs, weights * values[following], len(rewards))
            worth = (rewards + future).reshape(size, -1)
            previous, values = values, worth.max(1)
            if np.abs(values - previous).max() <= span * (1e-4 if optimism > 0 else 1e-10):
                break
        return worth

    # As a `DynamicsModel`, for imagined episodes and `load_dynamics`.

    def noise(self, rng: np.random.Generator, rows: int) -> Arrays:
        return {"noise": rng.random(rows)}

    def predict(self, tensors: Tensors) -> Tensors:
        """With noise, one of the pair's real steps; otherwise their commonest next state and their
        means. An untried pair stays where it is, at the lowest reward."""
        rows, columns = {k: x.numpy(force=True) for k, x in tensors.items()}, self._replay.columns
        pairs = self.states(rows) * self.choices.size + self.choices.numbers(rows)
        outputs = {NEXT + name: rows[name].copy() for name in self._replay.states}
        numbers = np.full((len(pairs), 3), [self._lowest, 0, 1], np.float32)
        for index, pair in enumerate(pairs.tolist()):
            if (steps := self._rows.get(pair)) is None:
                continue
            doubt = 1 / (1 + len(steps))
            if "noise" in rows:
                steps = [row := steps[int(rows["noise"][index] * len(steps))]]
            else:
                keys = self._keys({k: columns[k][steps] for k in outputs}, NEXT)
                row = steps[keys.index(Counter(keys).most_common(1)[0][0])]
            for name, array in outputs.items():
                array[index] = columns[name][row]
            numbers[index] = *(columns[k][steps].mean() for k in ("rewards", "terminated")), doubt
        outputs |= dict(zip(("reward", "termination", "disagreement"), numbers.T, strict=True))
        outputs["novelty"] = 2 * outputs["disagreement"]  # over 1 if it is untried
        return as_tensors(outputs | {"out_of_range": np.zeros(len(pairs), bool)})


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


def _grown(array: np.ndarray, rows: int, value: float) -> np.ndarray:
    """With at least so many rows. It doubles, so that growing row by row takes linear time."""
    if len(array) >= rows:
        return array
    return np.concatenate([array, np.full((rows, *array.shape[1:]), value, array.dtype)])
