"""The policy's objective, bound to a batch whose rows it is then given in minibatches."""

from collections.abc import Sequence

import numpy as np
import torch

from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Tensors
from torchpolicy.training.fine_tuning import critic_mask


class Gradients:
    def __init__(
        self, policy: TorchPolicy, batch: Tensors, parts: Sequence[np.ndarray], mode: Mode
    ) -> None:
        """`parts` are minibatches of row indices, with one of each shape that will be asked for."""
        self._objective, config = policy.objective, policy.config
        self._coefficients = policy.objective.coefficient_array(0)
        self._scheduled = any(len(points) > 1 for points in config.loss.coefficients.values())
        inputs = batch | {"coefficients": torch.from_numpy(self._coefficients)}
        self._programs = {}
        for shape, part in {part.shape: part for part in parts}.items():
            rows = part.copy()
            whole = shape == (len(batch[next(iter(policy.network.obs))]),)
            picked = {} if whole else {"rows": torch.from_numpy(rows)}
            program = Program(self._objective, policy.network, inputs | picked, mode)
            self._programs[shape] = rows, program
        self.mode = program.mode
        self._critic_steps = config.critic_steps
        if self._critic_steps:
            self._critic = critic_mask(policy, batch)

    def compute(self, rows: np.ndarray, timestep: int) -> Tensors:
        """The objective's outputs, which the next call overwrites."""
        if self._scheduled:
            self._coefficients[...] = self._objective.coefficient_array(timestep)
        target, program = self._programs[rows.shape]
        target[...] = rows
        program.run()
        if timestep < self._critic_steps:
            program.outputs["gradient"].mul_(self._critic)
        return program.outputs


def near_equal_parts(units: np.ndarray, rows_at_most: int) -> list[np.ndarray]:
    """So that no minibatch is left with a row or two. A unit is a row, or a sequence of rows."""
    count = -(-len(units) // (rows_at_most // units[0].size))
    return np.array_split(units, count) if count > 1 else [units]
