"""A progress bar on a terminal or in a notebook; plain lines elsewhere, and in the log."""

import html
import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_DRAWINGS = 30, 0.2


class Progress:
    def __init__(self, steps: int, total: int, unit: str, quiet: bool) -> None:
        self._total, self._line_steps, self._line_time = total, steps, time.monotonic()
        self._unit = unit
        self.scores: dict[str, float] = {}
        self._bar: _TerminalBar | _NotebookBar | None = None
        if not quiet and _in_notebook():
            self._bar = _NotebookBar(total)
        elif not quiet and sys.stdout.isatty():
            self._bar = _TerminalBar(min(steps, total), total)

    def update(self, steps: int, rate: float, has_stopped: bool) -> None:
        parts = [f"{steps:,}/{self._total:,} {self._unit}"]
        parts += [f"{name} {value:.4g}" for name, value in self.scores.items()]
        if rate:
            left = tqdm.format_interval(max(self._total - steps, 0) / rate)
            parts += [f"{rate:,.0f} {self._unit}/s", "stopped" if has_stopped else f"{left} left"]
        line = "  ".join(parts)
        if self._bar is not None:
            self._bar.show(min(steps, self._total), line)
        next_tenth = steps * 10 // self._total > self._line_steps * 10 // self._total
        if next_tenth or time.monotonic() - self._line_time > SECONDS_BETWEEN_LINES:
            self._line_steps, self._line_time = steps, time.monotonic()
            log.info("%s", line, extra={"file_only": self._bar is not None})

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _TerminalBar:
    def __init__(self, steps: int, total: int) -> None:
        self._bar = tqdm(
            total=total,
            initial=steps,
            file=sys.stdout,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            leave=False,
        )
        self.close = self._bar.close

    def show(self, steps: int, line: str) -> None:
        self._bar.set_description_str(line, refresh=False)
        self._bar.update(steps - self._bar.n)


class _NotebookBar:
    """Plain HTML, which needs no widgets and stays in a saved notebook."""

    def __init__(self, total: int) -> None:
        self._total, self._drawn_at, self._steps, self._line = total, 0.0, 0, ""
        self._handle = sys.modules["IPython.display"].display(
            self._content(), raw=True, display_id=True
        )

    def _content(self) -> dict[str, str]:
        bar = f'<progress value="{self._steps}" max="{self._total}"></progress>'
        text = f'<code style="white-space: pre">{html.escape(self._line)}</code>'
        return {"text/html": f"{bar} {text}", "text/plain": self._line}

    def show(self, steps: int, line: str) -> None:
        self._steps, self._line = steps, line
        if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def _draw(self) -> None:
        self._handle.update(self._content(), raw=True)
        self._drawn_at = time.monotonic()

    close = _draw


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return hasattr(shell, "kernel")
