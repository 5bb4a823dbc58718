"""`torchpolicy.load`, `torchpolicy.load_dynamics` and `torchpolicy.train`."""

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchpolicy.config.python_overrides import Overrides, as_text
from torchpolicy.config.targets import name_of
from torchpolicy.config.trust import Origin
from torchpolicy.errors import UserError
from torchpolicy.models import Model
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs import checkpoints

if TYPE_CHECKING:
    from torchpolicy.algorithms.dyna.dynamics import Dynamics
    from torchpolicy.training.callbacks import Callback


def load(
    run_dir: str | PathLike[str],
    checkpoint: str | None = None,
    *,
    trust: bool = False,
    model: type[Model] | None = None,
) -> TorchPolicy:
    """The policy of a run's "latest" or "best" checkpoint, or of one checkpoint file.

    The default is "latest", and for behaviour cloning "best". With `trust`, whatever code the run
    names may run, even if it came with the run. `model` is the class that it was trained with, if
    that was defined in a script or a notebook.
    """
    state = checkpoints.load(Path(run_dir), checkpoint)
    if model is not None:
        state["config"]["model"]["_target_"] = name_of(model)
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
    overrides: Overrides = (),
    env: Callable[[], Any] | None = None,
    config_dir: str | PathLike[str] | None = None,
    *,
    eval_env: Callable[[], Any] | None = None,
    model: type[Model] | None = None,
    loss: Callable[..., Any] | None = None,
    callbacks: Iterable["Callback"] = (),
    quiet: bool = False,
) -> Path:
    """Trains as the command line does, and returns the run directory.

    `overrides` are a dict by dotted key, or a list of KEY=VALUE. `env` and `eval_env` make a new
    env each time they are called. With `quiet`, only warnings are printed.
    """
    from torchpolicy.training.given import Given
    from torchpolicy.training.launch import train_from_overrides

    if isinstance(model, str) or isinstance(loss, str):
        raise UserError('model= and loss= take your own code.\nChoose by name: {"loss": "ppo"}.')
    watchers = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    given = Given(env, eval_env, watchers, quiet)
    return train_from_overrides(as_text(overrides, model=model, loss=loss), given, config_dir)
