"""`torchpolicy.load` and `torchpolicy.train`."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torchpolicy.policy import TorchPolicy
from torchpolicy.runs import checkpoints


def load(run_dir: str | PathLike[str], checkpoint: str | None = None) -> TorchPolicy:
    """The policy of a run's "latest" or "best" checkpoint, or of one checkpoint file.

    The default is "latest", and for behaviour cloning "best".
    """
    return TorchPolicy.from_state(checkpoints.load(Path(run_dir), checkpoint))


def train(
    overrides: Sequence[str] = (),
    env: Callable[[], Any] | None = None,
    config_dir: str | PathLike[str] | None = None,
) -> Path:
    """Trains as the command line does, and returns the run directory.

    `env` makes a new env each time it is called, in place of `env.id`.
    """
    from torchpolicy.training.launch import train_from_overrides

    return train_from_overrides(overrides, env, config_dir)
