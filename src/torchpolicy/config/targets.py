"""Finds the classes and functions that `_target_` keys name."""

import inspect
import itertools
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from torchpolicy.config.schema import Target
from torchpolicy.errors import UserError, suggest

# By name: what was given in Python or defined in a script, which no other process can import.
OBJECTS: dict[str, Any] = {}


def name_of(thing: Any) -> str:
    """A `_target_` that leads to this very class or function."""
    inner = getattr(thing, "func", thing)  # of a partial
    own_name = getattr(inner, "__qualname__", type(inner).__qualname__)
    # The bare function must never be found in place of a partial, whose arguments it would lose.
    name = f"{inner.__module__}.{own_name}{'' if inner is thing else '.<partial>'}"
    with suppress(ImportError, AttributeError, ValueError):
        if not is_in_session(name) and pkgutil.resolve_name(name) is thing:
            return name
    # Numbered, since one that is defined again must not replace an earlier run's.
    stem = name if is_in_session(name) else f"__main__.{name}"
    names = (f"{stem}#{number}" for number in itertools.count(1))
    return next(each for each in names if OBJECTS.setdefault(each, thing) is thing)


def objects_in(values: Any) -> dict[str, Any]:
    """Those that a config's values name, for another process."""
    if isinstance(values, str):
        return {values: OBJECTS[values]} if values in OBJECTS else {}
    items = values.values() if isinstance(values, dict) else values
    found = map(objects_in, items) if isinstance(values, dict | list) else []
    return {name: thing for each in found for name, thing in each.items()}


def is_in_session(name: str) -> bool:
    return name.startswith(("__main__.", "__main__:"))


def is_redefined(old: object, new: object) -> bool:
    """Whether two names are of one definition that was run twice."""
    if not (isinstance(old, str) and isinstance(new, str) and is_in_session(old)):
        return False
    return old.partition("#")[0] == new.partition("#")[0]


def _find(name: str) -> Any:
    if not is_in_session(name):
        return pkgutil.resolve_name(name)
    if "#" not in name or name not in OBJECTS:
        try:
            OBJECTS[name] = pkgutil.resolve_name(name.partition("#")[0])
        except (ImportError, AttributeError, ValueError):
            if not (alike := [each for each in OBJECTS if is_redefined(each, name)]):
                raise
            OBJECTS.setdefault(name, OBJECTS[alike[-1]])
    return OBJECTS[name]


def locate(key: str, section: Target, base: type | None = None) -> Callable[..., Any]:
    """With `base`, nothing else is accepted: a checkpoint cannot have any function called."""
    try:
        found: Callable[..., Any] = _find(section.target)
    except (ImportError, AttributeError, ValueError) as error:
        if is_in_session(section.target):
            raise UserError(
                f"the run's {key}, {section.target}, was defined in a script or a notebook.\n"
                "Define it again and pass it as you did to train; `load` takes model= too. For "
                "the command line, train with it in a module of its own."
            ) from error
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


def takes(key: str, section: Target) -> tuple[set[str], bool]:
    """The names of a section's function's parameters, and whether it accepts any other."""
    parameters = inspect.signature(locate(key, section)).parameters
    return {*parameters}, any(each.kind == each.VAR_KEYWORD for each in parameters.values())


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
