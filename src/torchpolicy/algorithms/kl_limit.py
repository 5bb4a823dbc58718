"""Holds the learning rate at which an iteration moves the policy by a KL of `max_kl`."""

import math
from statistics import fmean

LOWEST_RATE_LIMIT = 0.01


def movement(kls: list[float], minibatches: int) -> float:
    """The KL of the last epoch, from that of each minibatch so far. The first is of no step: it
    comes from the normalisers' change, or from dropout."""
    return fmean(kls[-minibatches:]) - kls[0] if kls else 0


def next_rate_limit(share: float, kl: float, max_kl: float) -> float:
    """After an iteration at that `share` of the configured rate. The KL grows with the square of a
    step, and a noisy estimate of it moves the rate less."""
    change = 2 if kl < max_kl / 16 else min(max(math.sqrt(max_kl / kl), 0.5), 1.25)
    return max(share * change, LOWEST_RATE_LIMIT)
