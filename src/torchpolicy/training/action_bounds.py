"""Moves a policy whose action bounds were guessed from data to the bounds of a real env."""

import numpy as np
from gymnasium import Space

from torchpolicy.config.schema import ModelConfig
from torchpolicy.spaces.distributions import BoxDistribution
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, categories


def in_other_bounds(
    spaces: Spaces, weights: Arrays, model: ModelConfig, actions: Space
) -> tuple[Spaces, Arrays]:
    """Of the built-in actor-critic. Its Gaussians stay the same in the env's units. If the actions
    differ in more than their bounds, nothing changes."""
    old, new = Leaves("action", spaces.action), Leaves("action", actions)
    if spaces.action == actions or list(old) != list(new):
        return spaces, weights
    moved, first = {name: x.copy() for name, x in weights.items()}, 0
    last_layer = f"model.actor.{2 * len(model.hidden)}"
    for index, (guessed, real) in enumerate(zip(old.values(), new.values(), strict=True)):
        if not (guessed.is_box and real.is_box and guessed.shape == real.shape):
            if guessed.space != real.space:
                return spaces, weights
            first += int(categories(real.space)[0].sum())
            continue
        before, after = BoxDistribution(guessed.space), BoxDistribution(real.space)
        gain = (before.radius / after.radius).numpy()
        shift = ((before.center - after.center) / after.radius).numpy()
        for _ in range(model.components):
            rows = slice(first, first := first + after.size)
            moved[f"{last_layer}.weight"][rows] *= gain[:, None]
            moved[f"{last_layer}.bias"][rows] = moved[f"{last_layer}.bias"][rows] * gain + shift
        part = f"model.action_distribution.parts.{index}"
        moved[f"{part}.log_std"] += np.log(gain)
        if model.components > 1:
            moved[f"{part}.offsets"] *= gain
            first += model.components  # the logits of their weights
    return spaces._replace(action=actions), moved
