"""`${oc.env:NAME}` in arguments for users' code. It may be a secret, so a config holds the
reference, and the value is read only where it is passed on."""

import os
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchpolicy.errors import UserError

PREFIX = "${oc.env:"
_READER = re.compile(r"\$\{\s*oc\.(env|decode)\s*:")
_NAME = re.compile(r"\$\{oc\.env:'([^']+)'")
SHORTEST_SECRET = 6  # a shorter value would be found all over a log
_values: dict[str, str] = {}  # that this process has read, each with its reference


def unread(config: str) -> Any:
    """Of a config in YAML: a copy that resolves all but environment variables, if it reads any."""
    if not any(match[1] == "env" for match in _READER.finditer(config)):
        return None
    for name in ("env", "decode"):
        OmegaConf.register_new_resolver(f"unread.{name}", _Unread(name), replace=True)
    return OmegaConf.create(_READER.sub(r"${unread.\1:", config))


class _Unread:
    """Gives back the text that called it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any) -> str:
        quoted = ["null" if x is None else f"'{_escaped(str(x))}'" for x in arguments]
        return f"${{oc.{self._name}:{','.join(quoted)}}}"


def _escaped(text: str) -> str:
    return text if PREFIX in text else text.replace("'", "\\'")


def resolved(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: resolved(each) for key, each in value.items()}
    if isinstance(value, list):
        return [resolved(each) for each in value]
    if not (isinstance(value, str) and PREFIX in value):
        return value
    names = _NAME.findall(value)
    for name in names:
        if len(secret := os.environ.get(name, "")) >= SHORTEST_SECRET:
            _values[secret] = f"{PREFIX}{name}}}"
    try:
        return OmegaConf.create({"value": value}).value
    except OmegaConfBaseException:
        missing = " or ".join(name for name in names if name not in os.environ) or value
        raise UserError(f"the config reads the environment variable {missing}.\nSet it.") from None


def hidden(text: str) -> str:
    """For a log, since an exception may quote the arguments that caused it."""
    for value, stand_in in _values.items():
        text = text.replace(value, stand_in)
    return text
