"""A progress bar on a terminal; plain lines elsewhere, and in the log."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, steps: int, total: int, unit: str) -> None:
        self._total, self._line_steps, self._line_time = total, steps, time.monotonic()
        self._unit = unit
        self.scores: dict[str, float] = {}
        self._bar = tqdm(
            total=total,
            initial=min(steps, total),
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            leave=False,
        )

    def update(self, steps: int, rate: float) -> None:
        parts = [f"{steps:,}/{self._total:,} {self._unit}"]
        parts += [f"{name} {value:.4g}" for name, value in self.scores.items()]
        if rate:
            left = tqdm.format_interval(max(self._total - steps, 0) / rate)
            parts += [f"{rate:,.0f} {self._unit}/s", f"{left} left"]
        line = "  ".join(parts)
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(min(steps, self._total) - self._bar.n)
        next_tenth = steps * 10 // self._total > self._line_steps * 10 // self._total
        if next_tenth or time.monotonic() - self._line_time > SECONDS_BETWEEN_LINES:
            self._line_steps, self._line_time = steps, time.monotonic()
            log.info("%s", line, extra={"file_only": not self._bar.disable})

    def close(self) -> None:
        self._bar.close()
