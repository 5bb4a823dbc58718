"""The batched-env interface. Autoreset conventions end here: every step is a real transition."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from torchpolicy.envs.reading import MisreadError, read_mask
from torchpolicy.errors import UserError, first_line, suggest
from torchpolicy.spaces.checks import Checker, Fault, first_non_finite
from torchpolicy.spaces.columns import INFO
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces
from torchpolicy.spaces.masks import MASK, MaskLayout

log = logging.getLogger(__name__)
Endings = dict[int, dict[str, Any]]  # the last info of each row whose episode has just ended
ANY_ROW = -1


class Episode(NamedTuple):
    row: int
    total_reward: float
    length: int
    info: dict[str, Any]


class BatchedEnv(ABC):
    """Its arrays have one row for each env, and are overwritten in place by every step.

    `frame` is what to act on next: `obs...`, `action_mask` and `episode_start`. Where an episode
    has ended it already shows the next one, and `final` holds the old one's last observation.
    """

    backend: str  # for result.json
    time_limit: int | None = None  # of an episode, if the env states one
    clips_rewards = False  # it applies `env.reward_clip` itself
    borrowed = False  # then another batch closes its envs
    first_row = 0  # for messages: its place in a larger batch

    def __init__(self, name: str, spaces: Spaces, num_envs: int, use_masks: bool) -> None:
        self.name, self.spaces, self.num_envs = name, spaces, num_envs
        # Workers divide a batch. Each draws the random numbers of all of it, and keeps its part.
        self.total, self.part = num_envs, slice(0, num_envs)
        self.obs, self.actions = Leaves("obs", spaces.observation), Leaves("action", spaces.action)
        self.masks = MaskLayout(spaces.observation, spaces.action)
        self.rewards = np.zeros(num_envs)
        self.terminated, self.truncated = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        self.final = self.obs.zeros(num_envs)
        self.info: Arrays = {}  # the columns that `watch` has asked for
        self._episode_start = np.ones(num_envs, bool)
        self.frame = self.obs.zeros(num_envs) | {"episode_start": self._episode_start}
        if spaces.masked:
            self.frame[MASK] = np.ones((num_envs, self.masks.size), bool)
        self._checks_masks = use_masks and bool(spaces.masked or self.masks.observed)
        if use_masks:
            self.masks.check_observed()
        self._checker = Checker(self.obs)
        watched = [self.rewards, *(self.frame[name] for name in self.obs)]
        self._floats = [array.reshape(-1) for array in watched if array.dtype.kind == "f"]
        self._floats_suffice = not (self._checks_masks or self._checker.has_ranges)
        self.active = list(range(num_envs))  # evaluation stops stepping the envs that are done
        self._steps, self._started = 0, np.zeros(num_envs, np.int64)
        self._returns = np.zeros(num_envs)
        self._flags_set = True
        self._is_abandoned = False
        self.may_replay, self.replayed_steps = True, 0  # by `load_state`
        self.not_restored: str | None = None  # an attribute that `load_state` left different
        # The row whose step or reset is under way. It stays set if that fails.
        self.waiting_for: int | None = None
        # Attributes from before a resume. `load_state` or `start_anew` sets them.
        self.pending_attrs: dict[str, Any] = {}

    @property
    def steps(self) -> int:
        return self._steps

    @abstractmethod
    def _reset(self, seeds: Sequence[int]) -> None:
        """Fills the observations and masks of `frame`."""

    @abstractmethod
    def _step(self, actions: list[np.ndarray]) -> Endings:
        """Fills those and `rewards`; where episodes end, also `final` and the flags."""

    @abstractmethod
    def close(self) -> None: ...

    def be_part_of(self, total: int, part: slice, seed: int) -> None:
        """`seed` is that of the whole batch's first row."""
        self.total, self.part, self.first_row = total, part, part.start

    def watch(self, keys: list[str]) -> None:
        """From now on, `info` holds these entries of each step's info, one number each."""
        if keys and self.backend in ("tensor", "envpool"):
            raise UserError(
                f"info['{keys[0]}'] is needed, but {self.name} gives no info with the "
                f"{self.backend} backend.\nUse env.backend=sync, with a Gymnasium env."
            )
        self.info = {INFO + key: np.zeros(self.num_envs, np.float32) for key in keys}

    def keep_final_masks(self) -> None:
        """From now on, `final` has the mask of a truncated episode's last observation too."""
        if self.spaces.masked:
            self.final[MASK] = self.frame[MASK].copy()

    def set_attr(self, name: str, value: Any) -> None:
        """On every env, which must have such an attribute already."""
        raise UserError(
            f"{name} cannot be set with the {self.backend} backend.\nUse env.backend=sync."
        )

    def _lacks(self, name: str, known: Iterable[str]) -> UserError:
        hint = suggest(name, [each for each in known if not each.startswith("_")])
        return UserError(f"{self.name} has no attribute {name} to set.\n{hint}")

    def _set_pending_attrs(self) -> None:
        for name, value in self.pending_attrs.items():
            try:
                self.set_attr(name, value)
            except Exception as error:  # the env's code may have changed
                log.warning("The saved %s is not set again: %s", name, first_line(error))
        self.pending_attrs = {}

    def _snapshot(self) -> Any:
        """Plain data from which `_restore` may bring a new batch of these envs to this point."""
        return None

    def _restore(self, snapshot: Any) -> bool:
        return False

    def reset(self, seeds: Sequence[int]) -> None:
        self.active = list(range(self.num_envs))
        self._started[:], self._returns[:], self.waiting_for = self._steps, 0, ANY_ROW
        with self.naming_faults():
            self._reset(seeds)
        self._episode_start[:] = self._flags_set = True
        self.rewards[:] = 0
        self.check()
        self.waiting_for = None

    def step(self, actions: list[np.ndarray]) -> list[Episode]:
        """Takes one array for each leaf of the action space. Returns the episodes that ended."""
        if self._flags_set:
            self.terminated[:] = self.truncated[:] = self._episode_start[:] = False
        self._steps += 1
        self.waiting_for = ANY_ROW
        try:
            endings = self._step(actions)
        except MisreadError as error:
            raise self._unreadable(error.fault) from None
        self._returns += self.rewards
        self._flags_set = bool(endings)
        if self._floats_suffice and not endings and not self.info:  # the usual step
            for array in self._floats:
                if not math.isfinite(array.dot(array)):
                    self.check()
            self.waiting_for = None
            return []
        self.check()
        self.waiting_for = None
        episodes = []
        for row, info in endings.items():
            length = self._steps - self._started.item(row)
            episodes.append(Episode(row, self._returns.item(row), length, info))
            self._started[row], self._returns[row] = self._steps, 0
            self._episode_start[row] = True
        return episodes

    def check(self) -> None:
        fault = first_non_finite("reward", self.rewards) or self._checker.first_fault(self.frame)
        if self._flags_set and not fault:
            for name, array in self.final.items():
                fault = fault or (
                    first_non_finite(name, array) if array.dtype.kind == "f" else None
                )
        for name, array in self.info.items():
            fault = fault or first_non_finite(name, array)
        if self._checks_masks and not fault:
            fault = self._mask_fault()
        if fault:
            raise UserError(
                f"{self.describe(fault.row)} returned {fault.what} in its {self._where(fault)}.\n"
                "Fix the env; nothing was learned from that step."
            )

    def _mask_fault(self) -> Fault | None:
        try:
            row = self.masks.first_empty_row(self.frame)
        except UserError:  # a mask in the observation holds more than flags
            with self.naming_faults():
                for row in range(self.num_envs):
                    read_mask(
                        self.masks, tuple(self.frame[k][row] for k in self.masks.observed), row
                    )
            raise
        return None if row is None else Fault(MASK, row, "no legal action")

    def describe(self, row: int) -> str:
        return self.name if row == ANY_ROW else f"{self.name} (env {self.first_row + row})"

    def _where(self, fault: Fault) -> str:
        field = fault.name.replace("obs", "observation", 1)
        age = self._steps - self._started[fault.row]
        return f"{field} at step {self._steps}, which is step {age} of its episode"

    def _unreadable(self, fault: Fault) -> UserError:
        what, _, fix = fault.what.partition("\n")
        return UserError(
            f"{self.describe(fault.row)} returned an unreadable {self._where(fault)}: "
            f"{what.rstrip('.')}.\n{fix or 'Correct the value, or the space that describes it.'}"
        )

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except MisreadError as error:
            raise self._unreadable(error.fault) from None

    def abandon(self) -> None:
        """An error has cut short what was recording its steps, so a resume starts new episodes."""
        self._is_abandoned = True

    def state(self) -> dict[str, Any]:
        if self._is_abandoned:
            return {"snapshot": None}
        return {
            "backend": self.backend,
            "snapshot": self._snapshot() if self.waiting_for is None else None,
            "frame": self.frame,
            "rewards": self.rewards,
            "steps": self._steps,
            "started": self._started,
            "returns": self._returns,
        }

    def load_state(self, state: dict[str, Any]) -> bool:
        """Whether the episodes in progress came back exactly. If not, call `start_anew`."""
        usable = state["snapshot"] is not None and state.get("backend") in (None, self.backend)
        if not (self.may_replay and usable and self._restore(state["snapshot"])):
            return False
        shown = [name for name in self.frame if name in self.obs or name == MASK]
        if not all(np.array_equal(self.frame[name], state["frame"][name]) for name in shown):
            return False
        self._episode_start[:] = state["frame"]["episode_start"]
        if (self.rewards != state["rewards"])[~self._episode_start].any():
            return False
        self.rewards[:] = state["rewards"]
        self._steps = state["steps"]
        self._started[:], self._returns[:] = state["started"], state["returns"]
        self.pending_attrs = {}
        return True

    @property
    def difference(self) -> str | None:
        """What `load_state` left other than it was, though the episodes came back."""
        return self.not_restored and f"{self.not_restored} did not come back to its saved value"

    def start_anew(self, rng: np.random.Generator) -> str:
        """For a resume that is not exact. Returns the reason."""
        self._set_pending_attrs()
        self.reset(rng.integers(2**31, size=self.total)[self.part].tolist())
        return f"{self.name} could not be brought back to where it was, and starts new episodes"


def may_give_masks(observation_space: Any, action_space: Any, use_masks: bool) -> bool:
    """Whether a mask from `info` or a method would be used."""
    layout = MaskLayout(observation_space, action_space)
    return use_masks and layout.size > 0 and not layout.observed
