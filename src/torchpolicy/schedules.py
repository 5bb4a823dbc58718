"""Values that change with the number of env steps."""

import math
from bisect import bisect_right
from collections.abc import Sequence

Points = Sequence[tuple[float, float]]


def interpolate(points: Points, step: float) -> float:
    """Straight lines between sorted (step, value) points, and level outside them."""
    after = bisect_right(points, (step, math.inf))
    if after == 0:
        return points[0][1]
    if after == len(points):
        return points[-1][1]
    (start, first), (end, last) = points[after - 1], points[after]
    return first + (last - first) * (step - start) / (end - start)


def value_at(value: float | Points, step: float) -> float:
    return value if isinstance(value, int | float) else interpolate(value, step)


def anneal(kind: str, final: float, progress: float) -> float:
    """From 1 to `final` as `progress` goes from 0 to 1, along a line or half a cosine."""
    progress = min(progress, 1.0)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else 1 - progress
    return final + (1 - final) * remaining
