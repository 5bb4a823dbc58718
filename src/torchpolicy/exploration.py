"""How real actions are picked: `function(choices, rng, **coefficients) -> actions`.

Those here must only pick among the choices, since `Explorer` asks them in advance, with labels.
"""

from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map


class Choices(NamedTuple):
    """Each is batched as a Gymnasium vector env batches it. The actions are all legal."""

    obs: Any
    sampled: Any  # from the policy's distribution
    greedy: Any  # its most likely ones
    random: Any  # uniform


def sample(choices: Choices, rng: np.random.Generator) -> Any:
    return choices.sampled


def random(choices: Choices, rng: np.random.Generator) -> Any:
    return choices.random


def epsilon_greedy(choices: Choices, rng: np.random.Generator, *, epsilon: float) -> Any:
    explores = rng.random(len(tree_leaves(choices.greedy)[0])) < epsilon
    return tree_map(
        lambda random, greedy: np.where(explores, random.T, greedy.T).T,
        choices.random,
        choices.greedy,
    )
