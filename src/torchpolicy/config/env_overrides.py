"""Overrides of a saved run's env, for evaluating or recording in another."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from torchpolicy.config.flat import merged
from torchpolicy.config.resuming import parse_overrides
from torchpolicy.config.schema import EnvConfig
from torchpolicy.config.validation import parse_section
from torchpolicy.errors import UserError

_KEYS = "id", "kwargs", "wrappers", "backend", "num_envs"


def overridden(
    env: EnvConfig, overrides: Sequence[str], training: EnvConfig | None
) -> tuple[EnvConfig, EnvConfig]:
    """The env to use; and one with the overrides alone, which are the user's own word."""
    typed = OmegaConf.create()
    for override in parse_overrides(list(overrides)):
        section, _, key = override.key_or_group.removeprefix("eval.").partition(".")
        if section != "env" or key.partition(".")[0] not in _KEYS:
            keys = ", ".join(f"env.{each}" for each in _KEYS)
            raise UserError(f"{override.key_or_group} cannot be changed here.\nThese can: {keys}.")
        OmegaConf.update(typed, key, override.value())
    given: Any = OmegaConf.to_container(typed)
    values = env.model_dump(mode="json", by_alias=True)
    if given.get("id", env.id) != env.id:  # another env inherits no kwargs
        values["kwargs"] = training.kwargs if training and training.id == given["id"] else {}
    return (
        parse_section(EnvConfig, "env", merged(values, given)),
        parse_section(EnvConfig, "env", {"id": None, "num_envs": 1} | given),
    )
