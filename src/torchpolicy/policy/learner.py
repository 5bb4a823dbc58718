"""The only update: one flat gradient, averaged across ranks, clipped, and given to an optimizer."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchpolicy.devices import CPU
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode, Program, Repeated
from torchpolicy.policy.objective import Objective
from torchpolicy.policy.updater import Updater
from torchpolicy.processes.ranks import ALONE, Ranks
from torchpolicy.runs.metrics import Tally
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors

Rows = np.ndarray | Tensor | None
_NONE: frozenset[str] = frozenset()


class Gradient(NamedTuple):
    flat: Tensor  # the next one overwrites it
    statistics: list[float]
    outputs: Tensors
    tags: tuple[str, ...]  # of the statistics


class Learner:
    """A trainer gives it a batch that is refilled in place, and then takes `step`s on rows of
    that. Other callers bring their arrays to `gradient_of`."""

    def __init__(
        self,
        objective: Objective,
        updater: Updater,
        mode: Mode,
        batch: Tensors | None = None,
        minibatches: Iterable[Rows] = (),
        ranks: Ranks = ALONE,
        tally: Tally | None = None,
        every_group: bool = False,
    ) -> None:
        """The shapes of any `minibatches` are made ready now, rather than at their first step.
        A group that is not due costs nothing, unless gradients are wanted for `every_group`."""
        self.objective, self.updater, self._mode = objective, updater, mode
        self._repeated = Repeated(objective, objective.module, mode)
        self._programs: dict[object, tuple[Arrays, Program, tuple[str, ...]]] = {}
        self._batch, self._ranks, self._tally = batch or {}, ranks, tally
        self._skips = bool(updater.periodic) and not every_group
        self._warm_up = objective.warm_up(batch) if batch else None
        for rows in minibatches:
            for skipped in updater.every_skipped() if self._skips else [_NONE]:
                self._program(rows, skipped)

    @property
    def updates(self) -> int:
        """By any learner of this model."""
        return self.updater.updates

    @property
    def mode(self) -> Mode:
        """How its gradients really run."""
        return min((each[1].mode for each in self._programs.values()), default=self._mode)

    @property
    def tags(self) -> tuple[str, ...]:
        """Of the statistics of an update in which every group is due."""
        return self._tags(_NONE)

    def _tags(self, skipped: frozenset[str]) -> tuple[str, ...]:
        tags = self.objective.statistics.get(skipped, ())
        return tags if self._ranks.size == 1 else (*tags, "time/allreduce_latency")

    def step(
        self, timestep: int, rows: np.ndarray | None = None, share: float | None = None
    ) -> Gradient:
        """`rows` are indices into the batch: [B], or [B, steps] for a recurrent model."""
        if rows is not None:
            rows = np.asarray(rows)
            if rows.dtype.kind not in "iu" or not rows.size:
                raise UserError("rows must be one or more indices. For a mask, use np.flatnonzero.")
        gradient = self.gradient(timestep, rows, share)
        self.apply_and_log(gradient, timestep)
        return gradient

    def gradient(self, timestep: int, rows: Rows = None, share: float | None = None) -> Gradient:
        """Of some rows of the batch, or all. It is a mean over the ranks, in which this one's
        `share` is an equal one unless it is given."""
        skipped = self.updater.skipped() if self._skips else _NONE
        inputs, program, tags = self._program(rows, skipped)
        if isinstance(rows, Tensor):
            program.inputs["rows"].copy_(rows)
        elif rows is not None:
            inputs["rows"][...] = rows
        if self.objective.varies:
            for name, array in self._inputs_at(timestep, rows).items():
                inputs[name][...] = array
        program.run()
        flat, statistics = program.outputs["gradient"], program.outputs["statistics"]
        if self._warm_up is not None and timestep < self._warm_up[0]:
            flat.mul_(self._warm_up[1])
        if self._ranks.size == 1:
            return Gradient(flat, statistics.tolist(), program.outputs, tags)
        # In one all-reduce. With the statistics in it, all ranks stop at the same KL.
        message = torch.cat([flat, statistics.to(flat.device)])
        message *= 1 / self._ranks.size if share is None else share
        began = time.perf_counter()
        means = self._ranks.add_up(message)[len(flat) :].tolist()
        return Gradient(
            message[: len(flat)], [*means, time.perf_counter() - began], program.outputs, tags
        )

    def gradient_of(self, batch: Arrays, timestep: int) -> Gradient:
        """Of new arrays, for every group."""
        rows = len(next(iter(batch.values())))
        inputs = batch | self.objective.inputs_at(timestep, self.updates, rows)
        outputs = as_tensors(self._repeated(inputs))
        return Gradient(outputs["gradient"], outputs["statistics"].tolist(), outputs, self.tags)

    def apply_and_log(self, gradient: Gradient, timestep: int) -> None:
        norm = self.updater.apply(gradient.flat, timestep)
        if self._tally is not None:
            self._tally.add((*gradient.tags, "grad/global_norm"), [*gradient.statistics, norm])

    def _inputs_at(self, timestep: int, rows: Rows) -> Arrays:
        count = len(next(iter(self._batch.values()))) if rows is None else math.prod(rows.shape)
        update = self.updates * self._ranks.size + self._ranks.rank
        return self.objective.inputs_at(timestep, update, count)

    def _program(
        self, rows: Rows, skipped: frozenset[str]
    ) -> tuple[Arrays, Program, tuple[str, ...]]:
        key = None if rows is None else rows.shape, skipped
        if key not in self._programs:
            inputs = self._inputs_at(0, rows)
            bound = dict(self._batch)
            if isinstance(rows, Tensor) and rows.device != CPU:
                bound["rows"] = rows.clone()
            elif rows is not None:
                inputs["rows"] = np.asarray(rows).astype(np.int64)
            bound |= as_tensors(inputs)
            function = partial(self.objective, skipped=skipped)
            program = Program(function, self.objective.module, bound, self._mode)
            self._programs[key] = inputs, program, self._tags(skipped)
        return self._programs[key]
