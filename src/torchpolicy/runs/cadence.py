"""When to log, evaluate and save."""

import math
import time

from torchpolicy.config.schema import Config

NEVER = 2**62


class Every:
    """Due at each multiple of `steps` (0: never), or after `seconds`."""

    def __init__(self, steps: int, last: int, seconds: float = math.inf) -> None:
        self._steps, self._seconds = steps, seconds
        self.mark(last)

    def mark(self, now: int) -> None:
        self.last = now
        self.next = (now // self._steps + 1) * self._steps if self._steps else NEVER
        self._deadline = time.monotonic() + self._seconds

    def due(self, now: int) -> bool:
        return now >= self.next or (now > self.last and time.monotonic() > self._deadline)

    def passed(self, now: int) -> bool:
        """`due`, and if so `mark`."""
        if is_due := self.due(now):
            self.mark(now)
        return is_due


def of_logs(config: Config, last: int) -> Every:
    if config.log_every is not None:
        return Every(config.log_every, last)
    return Every(_share(config, 100), last, seconds=10)


def of_evaluations(config: Config, last: int) -> Every:
    every = config.eval.every
    return Every(_share(config, 10) if every is None else every, last)


def of_checkpoints(config: Config, last: int) -> Every:
    if config.checkpoint.every is not None:
        return Every(config.checkpoint.every, last)
    return Every(_share(config, 10), last, seconds=300)


def _share(config: Config, parts: int) -> int:
    return -(-config.total_steps // parts)
