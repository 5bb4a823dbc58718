"""Reads back what a run wrote for TensorBoard."""

import logging
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchpolicy.errors import UserError


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def history(run_dir: str | PathLike[str]) -> dict[str, Series]:
    """Every scalar of a run, by tag. A resumed run gives one series, with no undone step."""
    path = Path(run_dir).expanduser()
    if not any(path.glob("events.out.tfevents.*")):
        raise UserError(f"{path} holds no logs.\nGive the run directory that training returned.")
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each resume
    events = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()
    points = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    return {
        tag: Series(np.array([x.step for x in each]), np.array([x.value for x in each]))
        for tag, each in points.items()
        if each
    }
