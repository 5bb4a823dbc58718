"""Hydra's and OmegaConf's errors, as short ones that name the fix."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from torchpolicy.config.composition import CONF, GROUPS, key_of
from torchpolicy.config.validation import LOSSES_THAT_TAKE, no_effect
from torchpolicy.errors import UserError, suggest


@contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value.\nAdd {error.full_key}=VALUE.") from None
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        hint = suggest(option, error.options) if error.options else "Check the name."
        if group == "env":
            hint = f"For a Gymnasium env, write env.id={option}."
        raise UserError(f"{group}={option} does not exist.\n{hint}") from None
    except (HydraException, OmegaConfBaseException) as error:
        if match := re.match(r"Could not override '([^']+)'", str(error)):
            raise _unknown_key(match[1], overrides) from None
        lines = [line for line in str(error).splitlines() if line.strip() and "http" not in line]
        hint = "Write each override as KEY=VALUE, and quote values that hold spaces or commas."
        raise UserError("\n".join([*lines[:4], hint])) from None
    except ValueError as error:
        if "No trials are completed" not in str(error):  # Optuna's words
            raise
        raise UserError("no trial gave an evaluation return.\nSee why above.") from None


def _unknown_key(key: str, overrides: Sequence[str]) -> UserError:
    chosen = dict(o.split("=", 1) for o in overrides if key_of(o) in GROUPS and "=" in o)
    loss = chosen.get("loss", "a3c")
    group, _, name = key.partition(".")
    for each in (group, key):
        if loss not in LOSSES_THAT_TAKE.get(each, [loss]):
            return no_effect(each, loss)
    if key.startswith(("env.kwargs.", "hooks.", "model.distribution.")):
        return UserError(f"{key} is a new key.\nPut a plus before it: +{key}=VALUE.")
    known, owners = {"experiment", *GROUPS}, []
    for file in sorted(CONF.rglob("*.yaml"), reverse=True):
        content: Any = OmegaConf.to_container(OmegaConf.load(file))
        content.pop("defaults", None)
        is_global = file.parent.name in ("conf", "loss")
        keys = set(_dotted(content, "" if is_global else f"{file.parent.name}."))
        known |= keys
        owners += [f"{group}={file.stem}"] * (key in keys and file.parent.name == group)
    if owners:
        return UserError(f"{key} has no effect here.\nRemove it, or add {' or '.join(owners)}.")
    near = [each for each in sorted(known, key=len) if each.rpartition(".")[2] == (name or key)]
    hint = f"Did you mean {near[0]}?" if near else suggest(key, known)
    if not hint.startswith("Did"):
        hint = "`train --help` lists the keys. A key of your own code needs a plus: +KEY=VALUE."
    return UserError(f"{key} is not a key.\n{hint}")


def _dotted(content: dict[str, Any], prefix: str) -> Iterator[str]:
    for key, value in content.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
