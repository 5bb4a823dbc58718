"""Overrides that are given in Python, as the text that the command line would have."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString

from torchpolicy.config.targets import name_of
from torchpolicy.errors import UserError

Overrides = Mapping[str, Any] | Sequence[str]
# Sections whose keys are the user's own, and so need a plus on the command line.
OPEN_SECTIONS = (
    *("env.kwargs.", "eval.env.kwargs.", "hooks.", "groups.", "postprocess."),
    "model.distribution.",
    *(f"data.columns.{role}." for role in ("observations", "actions", "next_observations")),
)
_TAKE_A_TARGET = "model", "loss", "optimizer", "exploration", "hooks", "postprocess"
_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./:-]*", re.ASCII | re.IGNORECASE)


def as_text(overrides: Overrides, **objects: Any) -> list[str]:
    """`objects` are classes or functions for the `_target_` of those sections."""
    named = [(f"{key}._target_", x) for key, x in objects.items() if x is not None]
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a dict, or a list of strings: {overrides.split()}.")
    if isinstance(overrides, Mapping):
        texts, pairs = [], [*_flattened(overrides, ""), *named]
    else:
        texts, pairs = list(overrides or ()), named
        if wrong := [each for each in texts if not isinstance(each, str)]:
            raise UserError(f"the override {wrong[0]!r} is not text.\nWrite KEY=VALUE, or a dict.")
    keys = [text.partition("=")[0] for text in texts] + [key for key, _ in pairs]
    if twice := [key for key, _ in named if keys.count(key) > 1]:
        raise UserError(f"{twice[0]} is given twice. Remove one of them.")
    # A class or function of the user's own has its own arguments.
    own = [key.removesuffix("_target_") for key in keys if key.endswith("._target_")]
    for key, value in pairs:
        plus = "++" if key.startswith((*OPEN_SECTIONS, *own)) else ""
        is_target = key.endswith("._target_") and not key.startswith(OPEN_SECTIONS)
        texts.append(f"{'' if is_target else plus}{key}={_text(key, value)}")
    return texts


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not re.fullmatch(r"\+{0,2}[A-Za-z_][\w./-]*", str(name), re.ASCII):
            raise UserError(f"{prefix}{name!r} cannot be a key.\nUse letters, digits and _.")
        key = prefix + name
        if isinstance(value, Mapping):
            if not value and key.startswith(OPEN_SECTIONS):
                yield key, value
            yield from _flattened(value, f"{key}.")
        elif callable(value) and key in (*_TAKE_A_TARGET, "model.distribution"):
            yield f"{key}._target_", value
        else:
            yield key, value


def _text(key: str, value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        return text if _WORD.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{_text(key, x)}" for k, x in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(_text(key, x) for x in value) + "]"
    if "env.kwargs." in key or not callable(value):
        fix = "Pass it in a function that makes the env: env=lambda: MyEnv(...)."
        if "env." not in key:
            fix = "Give numbers, text, lists, or a class or function."
        raise UserError(f"{key} cannot take a {type(value).__name__}: a config is text.\n{fix}")
    if hasattr(value, "parameters") and not isinstance(value, type):
        raise UserError(
            f"{key.removesuffix('._target_')} takes the class {type(value).__name__}, and not an "
            "instance of it.\nThe run builds it, once it knows the env's spaces."
        )
    return _text(key, name_of(value))
