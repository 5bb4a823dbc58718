"""Opens `data.expert`: a run, or a function from one observation to one action."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchpolicy.config.schema import Config, Target
from torchpolicy.config.targets import locate
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.experience.controller import Expert
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs import checkpoints
from torchpolicy.spaces.masks import MASK


def open_expert(config: Config, trusts: bool, has_env: bool) -> tuple[Config, Expert]:
    """The config gets the run's whole path and, if it names no other, the run's env."""
    named, values = config.settings.data_expert, config.to_dict()
    expert: Expert
    if isinstance(named, Target):
        expert = _function(named)
    else:
        path = Path(named).expanduser().absolute()
        origin, values["data"]["expert"] = Origin.of_run(path, trusts), str(path)
        expert = TorchPolicy.from_state(checkpoints.load(path), origin=origin)
        theirs = expert.config.env
        if not has_env and config.env.id in (None, theirs.id):
            origin.check_env(theirs, given=config.env)
            values["env"] = config.env.filled_from(theirs.model_dump(by_alias=True))
    if not has_env and values["env"]["id"] is None:
        raise UserError(f"loss={config.loss.algorithm} needs an env to act in.\nAdd env.id=ID.")
    return parse(values), expert


def _function(named: Target) -> Callable[..., Any]:
    found, options = locate("data.expert", named), named.options
    if not isinstance(found, type):
        _check_call(named, found, "observation", **options)
        return partial(found, **options) if options else found
    _check_call(named, found, **options)
    if not callable(instance := found(**options)):
        raise UserError(f"{named.target} needs a method __call__(self, obs) that gives an action.")
    return instance


def _check_call(
    named: Target, function: Callable[..., Any], /, *given: str, **options: Any
) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    mask = {MASK: None} if given and MASK in signature.parameters else {}
    try:
        signature.bind(*given, **options, **mask)
    except TypeError as error:
        raise UserError(
            f"cannot call {named.target}{' with one observation' if given else ''}: {error}.\n"
            f"Give its other arguments as 'data.expert={{_target_:{named.target},NAME:VALUE}}'."
        ) from None
