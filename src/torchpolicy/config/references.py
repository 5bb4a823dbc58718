"""`${oc.env:NAME}` in arguments for users' code. It may be a secret, so a config holds the
reference, and the value is read only where it is passed on."""

import os
import re
from typing import Any

from torchpolicy.errors import UserError

PREFIX = "${oc.env:"
_REFERENCE = re.compile(r"\$\{oc\.env:([^,}]+)(?:,([^}]*))?\}")
SHORTEST_SECRET = 6  # a shorter value would be found all over a log
_values: dict[str, str] = {}  # that this process has read, each with its reference


def reference(name: str, default: Any = None) -> str:
    return f"{PREFIX}{name}}}" if default is None else f"{PREFIX}{name},{default}}}"


def resolved(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: resolved(each) for key, each in value.items()}
    if isinstance(value, list):
        return [resolved(each) for each in value]
    return _REFERENCE.sub(_read, value) if isinstance(value, str) else value


def _read(match: re.Match[str]) -> str:
    name, default = match.groups()
    if (value := os.environ.get(name, default)) is None:
        raise UserError(f"the config reads the environment variable {name}.\nSet it.")
    if len(value) >= SHORTEST_SECRET:
        _values[value] = reference(name)
    return value


def hidden(text: str) -> str:
    """For a log, since an exception may quote the arguments that caused it."""
    for value, stand_in in _values.items():
        text = text.replace(value, stand_in)
    return text
