"""A config by dotted keys, for tables."""

from collections.abc import Iterable
from functools import reduce
from operator import getitem
from typing import Any


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def assign(values: dict[str, Any], changes: dict[str, Any]) -> None:
    """Sets the dotted keys of `changes`, in sections that are there already."""
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, values)[name] = value


def merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """At every depth, as an override by a dotted key would."""
    both = {
        k for k, x in changes.items() if isinstance(x, dict) and isinstance(values.get(k), dict)
    }
    return values | changes | {key: merged(values[key], changes[key]) for key in both}


def typed_values(overrides: Iterable[str], flat: dict[str, Any]) -> dict[str, Any]:
    """What each override's key is now, since a resume may have changed it; a group, as typed."""
    pairs = (each.lstrip("+~").partition("=") for each in overrides)
    return {key: flat.get(key, text) for key, _, text in pairs}
