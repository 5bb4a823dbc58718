"""Finds the classes and functions that `_target_` keys name."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from torchpolicy.config.schema import Target
from torchpolicy.errors import UserError, suggest


def locate(key: str, section: Target, base: type | None = None) -> Callable[..., Any]:
    """With `base`, nothing else is accepted: a checkpoint cannot have any function called."""
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(section.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import {key}._target_={section.target}: {error}.\n"
            "Check the name, and run from the folder that holds the module or set PYTHONPATH."
        ) from error
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(
            f"{key}._target_={section.target} must be a subclass of "
            f"{base.__module__}.{base.__name__}."
        )
    if not callable(found):
        raise UserError(f"{key}._target_={section.target} must name a class or a function.")
    return found


def check_arguments(
    key: str,
    section: Target,
    function: Callable[..., Any],
    given: int,
    other_keys: Iterable[str] = (),
) -> None:
    """Refuses keys that `function` does not take, or lacks, after its `given` first arguments."""
    parameters = list(inspect.signature(function).parameters.values())[given:]
    if any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters):
        return
    names = [parameter.name for parameter in parameters]
    for name in section.options:
        if name not in names:
            known = {*names, *other_keys, *type(section).model_fields} - {"target"}
            hint = suggest(name, known) if known else "Remove it."
            raise UserError(f"{key}.{name} is not an argument of {section.target}.\n{hint}")
    for parameter in parameters:
        name = parameter.name
        if parameter.default is parameter.empty and name not in {
            *section.options,
            *section.model_fields_set,
        }:
            raise UserError(f"{section.target} needs {name}.\nAdd +{key}.{name}=VALUE.")


def is_built_in(section: Target | None) -> bool:
    return section is None or section.target.startswith("torchpolicy.")
