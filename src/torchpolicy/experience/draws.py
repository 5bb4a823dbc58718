"""The random numbers of a tensor rollout: the noise of its actions and steps, and its starts."""

import numpy as np
import torch

from torchpolicy.devices import draws_on
from torchpolicy.envs.simulator import START
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.spaces.actions import ActionDistribution
from torchpolicy.spaces.leaves import Tensors, as_tensors


def redraw(
    buffers: Tensors, distribution: ActionDistribution, env: TensorEnvs, rng: np.random.Generator
) -> None:
    """Fills the [steps, envs, ...] `buffers`."""
    simulator, length = env.simulator, len(next(iter(buffers.values())))
    rows = length * env.total
    is_large = draws_on(simulator.device, rows)
    drawn = {} if is_large and distribution.redraw(buffers) else distribution.noise(rng, rows)
    drawn |= simulator.noise(env.rng, rows)
    if is_large and (count := _starts_needed(env.carried["age"], length)) < rows:
        # Each step sees the pool from a place of its own, so no two envs start alike at once.
        offsets = torch.from_numpy(env.rng.integers(count, size=(length, 1))).to(simulator.device)
        places = (offsets + torch.arange(env.total, device=simulator.device)) % count
        for name, pool in as_tensors(simulator.first_states(env.rng, count, START)).items():
            buffers[name][...] = pool.to(simulator.device)[places]
    else:
        drawn |= simulator.first_states(env.rng, rows, START)
    for name, tensor in as_tensors(drawn).items():
        buffers[name][...] = tensor.unflatten(0, (length, -1))[:, env.part]


def _starts_needed(ages: np.ndarray, length: int) -> int:
    """Any step may end an episode, but few do. This allows for one in every env, and for more
    that are all as short as the present ones are so far."""
    return len(ages) + int((length / (ages + 1)).sum())
