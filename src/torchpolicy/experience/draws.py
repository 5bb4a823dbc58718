"""The random numbers of a tensor rollout: the noise of its actions and steps, and its starts."""

import numpy as np
import torch
from torch import Tensor

from torchpolicy.devices import MOST_ROWS_DRAWN_ON_HOST, draws_on
from torchpolicy.envs.simulator import START
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.spaces.actions import ActionDistribution
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors

STARTS_FOR_EACH_EPISODE = 8  # then about one start in sixteen repeats another


def redraw(
    buffers: Tensors,
    distribution: ActionDistribution,
    env: TensorEnvs,
    rng: np.random.Generator,
    episodes: int,
) -> None:
    """Fills the [steps, envs, ...] `buffers`. The last rollout ended so many `episodes`."""
    simulator, length = env.simulator, len(next(iter(buffers.values())))
    rows = length * env.total
    is_large = draws_on(simulator.device, rows)
    drawn = {} if is_large and distribution.redraw(buffers) else distribution.noise(rng, rows)
    drawn |= simulator.noise(env.rng, rows)
    # Any step may end an episode, but few do.
    wanted = max(STARTS_FOR_EACH_EPISODE * episodes, MOST_ROWS_DRAWN_ON_HOST // 4)
    if is_large and wanted < rows:
        _scatter(simulator.first_states(env.rng, wanted, START), buffers)
    else:
        drawn |= simulator.first_states(env.rng, rows, START)
    for name, tensor in as_tensors(drawn).items():
        buffers[name][...] = tensor.unflatten(0, (length, -1))[:, env.part]


def _scatter(starts: Arrays, buffers: Tensors) -> None:
    """Gives each step one of the `starts`, at random."""
    picks: Tensor | None = None
    for name, pool in as_tensors(starts).items():
        buffer = buffers[name]
        if picks is None:
            picks = torch.randint(len(pool), buffer.shape[:2], device=buffer.device)
        buffer[...] = pool.to(buffer.device)[picks]
