"""The policy's objective, bound to a rollout's batch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy import TorchPolicy
from torchpolicy.training import plan
from torchpolicy.training.rollout import Rollout


class Minibatches:
    """Splits a rollout into near-equal parts, so that none is left with a row or two."""

    def __init__(self, policy: TorchPolicy, rollout: Rollout, mode: Mode, seed: int) -> None:
        self._objective, config = policy.objective, policy.config
        self.rng = np.random.default_rng(seed)
        self._coefficients = policy.objective.coefficient_array(0)
        self._scheduled = any(len(points) > 1 for points in config.loss.coefficients.values())
        inputs = rollout.batch | {"coefficients": torch.from_numpy(self._coefficients)}

        # A unit is what gets shuffled: a row's index, or the indices of a sequence of one env.
        self._units: np.ndarray = np.arange(rollout.size)
        if policy.is_recurrent():
            by_env = self._units.reshape(config.rollout_length, -1).T
            self._units = by_env.reshape(-1, plan.sequence_length(policy))
        at_most = (config.minibatch_size or rollout.size) // self._units[0].size
        parts = np.array_split(self._units, -(-len(self._units) // at_most))
        whole = len(parts) == 1 and not policy.is_recurrent()
        programs = {}
        for size, part in {len(part): part for part in parts}.items():
            rows = part.copy()
            picked = {} if whole else {"rows": torch.from_numpy(rows)}
            programs[size] = rows, Program(self._objective, policy.network, inputs | picked, mode)
        self._parts = [programs[len(part)] for part in parts]
        self.mode = self._parts[0][1].mode

    def gradients(self, timestep: int) -> Iterator[tuple[Tensor, list[float]]]:
        """One epoch. Each gradient is computed when asked for, with the weights of that moment."""
        if self._scheduled:
            self._coefficients[...] = self._objective.coefficient_array(timestep)
        order = self.rng.permutation(self._units) if len(self._parts) > 1 else self._units
        start = 0
        for rows, program in self._parts:
            rows[...] = order[start : start + len(rows)]
            start += len(rows)
            program.run()
            yield program.outputs["gradient"], program.outputs["statistics"].tolist()
