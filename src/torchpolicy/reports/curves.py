"""Learning curves: the mean over seeds, in its bootstrap interval."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from torchpolicy.files import replacing
from torchpolicy.reports import statistics
from torchpolicy.runs.history import history

MOST_CURVES, POINTS = 10, 100
_PANELS = {
    "eval/return": "evaluation return",
    "episode/return": "training return",
    "validation/loss": "validation loss",
}
Series = dict[str, np.ndarray]  # by tag: [2, points] of steps and values


def draw(
    groups: Mapping[str, Sequence[Path]], file: Path, title: str, log_steps: bool = False
) -> None:
    """Draws the first MOST_CURVES groups of runs."""
    shown = {name: [_read(run) for run in groups[name]] for name in list(groups)[:MOST_CURVES]}
    tags = [tag for tag in _PANELS if any(tag in run for runs in shown.values() for run in runs)]
    if len(groups) > MOST_CURVES:
        title += f": the best {MOST_CURVES} of {len(groups)}"
    labels = [textwrap.fill(f"{name} (n={len(runs)})", 110) for name, runs in shown.items()]
    columns = 1 if max(map(len, labels)) > 45 else min(len(labels), 2 + (len(labels) == 3))
    lines = sum(label.count("\n") + 1 for label in labels) / columns
    with rc_context({"text.parse_math": False}):  # a dollar in an override is no formula
        figure = Figure(figsize=(10, 4.2 + 0.22 * lines), layout="constrained")
        figure.suptitle(title)
        for axes, tag in zip(
            figure.subplots(1, len(tags) or 1, squeeze=False)[0], tags, strict=False
        ):
            for index, runs in enumerate(shown.values()):
                _band(axes, [run[tag] for run in runs if tag in run], f"C{index}")
            cloned = any("validation/loss" in run for runs in shown.values() for run in runs)
            axes.set(xlabel="samples" if cloned else "real env steps", ylabel=_PANELS[tag])
            axes.set_xscale("log" if log_steps else "linear")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        handles = [figure.axes[0].plot([], color=f"C{i}")[0] for i in range(len(labels))]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
        with replacing(file) as partial:
            figure.savefig(partial, dpi=110)


def _read(run: Path) -> Series:
    logged = history(run) if any(run.glob("events.out.tfevents.*")) else {}
    return {tag: np.array(logged[tag]) for tag in _PANELS if tag in logged}


def _band(axes: Axes, runs: list[np.ndarray], color: str) -> None:
    if not runs:
        return
    # Only where every seed has data, so that the mean is always of the same seeds.
    first, last = max(run[0, 0] for run in runs), min(run[0, -1] for run in runs)
    steps = np.unique(np.concatenate([run[0] for run in runs]).clip(min(first, last), last))
    steps = steps if len(steps) <= POINTS else np.linspace(first, last, POINTS)
    values = np.stack([np.interp(steps, *run) for run in runs], axis=1)
    center, (low, high) = statistics.mean(values), statistics.interval(values, statistics.mean)
    if len(steps) == 1:
        axes.plot(steps, center, "o", color=color)
        axes.vlines(steps, low, high, color=color, alpha=0.5)
    else:
        axes.plot(steps, center, color=color)
        axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=0)
