"""Whether a run's return was still rising when it ended."""

import numpy as np

Points = list[tuple[int, float]]  # steps and returns


def is_rising(training: Points, evaluations: Points, steps: int) -> bool:
    """The last fifth of the run must beat the fifth before: by more than its noise, and by a
    twentieth of all that the return has moved."""
    before, last = (
        np.array([x for step, x in training if low * steps < step <= high * steps])
        for low, high in ((0.6, 0.8), (0.8, 1.0))
    )
    if min(len(before), len(last)) < 2:
        return False
    # Training's return also rises as exploration fades, while the policy itself gets no better.
    earlier = [x for step, x in evaluations if step <= 0.8 * steps]
    if earlier and evaluations[-1][1] <= max(earlier):
        return False
    noise = np.sqrt(before.var(ddof=1) / len(before) + last.var(ddof=1) / len(last))
    gain, reach = last.mean() - before.mean(), np.ptp([x for _, x in training])
    return bool(gain > max(3 * noise, reach / 20))
