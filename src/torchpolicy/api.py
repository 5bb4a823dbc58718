"""`torchpolicy.load`, `torchpolicy.load_dynamics` and `torchpolicy.train`."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchpolicy.config.trust import Origin
from torchpolicy.errors import UserError
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs import checkpoints

if TYPE_CHECKING:
    from torchpolicy.algorithms.dyna.dynamics import Dynamics


def load(
    run_dir: str | PathLike[str], checkpoint: str | None = None, *, trust: bool = False
) -> TorchPolicy:
    """The policy of a run's "latest" or "best" checkpoint, or of one checkpoint file.

    The default is "latest", and for behaviour cloning "best". With `trust`, whatever code the run
    names may run, even if it came with the run.
    """
    state = checkpoints.load(Path(run_dir), checkpoint)
    return TorchPolicy.from_state(state, origin=Origin.of_run(Path(run_dir), trust))


def load_dynamics(run_dir: str | PathLike[str], *, trust: bool = False) -> "Dynamics":
    """The dynamics model of a loss=dyna run's latest checkpoint."""
    from torchpolicy.algorithms.dyna.dynamics import Dynamics

    state = checkpoints.load(Path(run_dir), "latest")
    if "dynamics" not in state.get("training", {}).get("algorithm", {}):
        raise UserError(f"{run_dir} has no dynamics model.\nGive the directory of a loss=dyna run.")
    if not state["training"]["algorithm"]["dynamics"]["updates"]:
        raise UserError(f"{run_dir} stopped before its model was first fitted.\nResume it.")
    return Dynamics.from_state(state, Origin.of_run(Path(run_dir), trust))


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
