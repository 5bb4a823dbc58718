"""The policy's objective, bound to a batch whose rows it is then given in minibatches."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.spaces.leaves import Tensors
from torchpolicy.training.fine_tuning import critic_mask


class Gradients:
    def __init__(
        self,
        policy: TorchPolicy,
        batch: Tensors,
        parts: Sequence[np.ndarray],
        mode: Mode,
        ranks: Ranks,
    ) -> None:
        """`parts` are minibatches of row indices, with one of each shape that will be asked for."""
        self._objective, self._ranks, config = policy.objective, ranks, policy.config
        self._coefficients = policy.objective.coefficient_array(0)
        self._scheduled = any(
            len(points) > 1 for points in self._objective.arguments.scheduled.values()
        )
        inputs = batch | {"coefficients": torch.from_numpy(self._coefficients)}
        self._programs = {}
        for shape, part in {part.shape: part for part in parts}.items():
            rows = part.copy()
            whole = shape == (len(batch[next(iter(policy.network.obs))]),)
            picked = {} if whole else {"rows": torch.from_numpy(rows)}
            program = Program(self._objective, policy.network, inputs | picked, mode)
            self._programs[shape] = rows, program
        self.tags = (*policy.objective.statistics, *["time/allreduce_latency"] * (ranks.size > 1))
        self._critic_steps = config.critic_steps
        if self._critic_steps:
            self._critic = critic_mask(policy, batch)

    @property
    def mode(self) -> Mode:
        return min(program.mode for _, program in self._programs.values())

    def compute(self, rows: np.ndarray, timestep: int, share: float | None = None) -> Tensors:
        """The objective's outputs, which the next call overwrites. The gradient and statistics are
        means over the ranks; this one's `share` of the rows is an equal one unless it is given."""
        if self._scheduled:
            self._coefficients[...] = self._objective.coefficient_array(timestep)
        target, program = self._programs[rows.shape]
        target[...] = rows
        program.run()
        if timestep < self._critic_steps:
            program.outputs["gradient"].mul_(self._critic)
        if self._ranks.size == 1:
            return program.outputs
        return self._averaged(program.outputs, 1 / self._ranks.size if share is None else share)

    def _averaged(self, outputs: Tensors, share: float) -> Tensors:
        """In one all-reduce. With the statistics in it, all ranks stop at the same KL."""
        gradient = outputs["gradient"]
        message = torch.cat([gradient, outputs["statistics"].to(gradient.device)]).mul_(share)
        began = time.perf_counter()
        statistics = self._ranks.add_up(message)[len(gradient) :].cpu()
        statistics = torch.cat([statistics, torch.tensor([time.perf_counter() - began])])
        return outputs | {"gradient": message[: len(gradient)], "statistics": statistics}


def near_equal_parts(units: np.ndarray, rows_at_most: int) -> list[np.ndarray]:
    """So that no minibatch is left with a row or two. A unit is a row, or a sequence of rows."""
    count = -(-len(units) // (rows_at_most // units[0].size))
    return np.array_split(units, count) if count > 1 else [units]
