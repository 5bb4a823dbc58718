"""Turns plain values into a `Config`, or says which key is wrong and what it should be."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import BaseModel, ValidationError, create_model

from torchpolicy.config.arguments import exploration_of, loss_of
from torchpolicy.config.schema import ACTOR_CRITIC, SAMPLING, Config, ModelConfig
from torchpolicy.config.settings import Settings, loss_keys, refuse_if_anothers
from torchpolicy.config.targets import is_built_in
from torchpolicy.errors import UserError, suggest


def parse(values: dict[str, Any]) -> Config:
    """Enough to act with. It imports nothing that the values name."""
    return _parsed(Config, values, values)


def parse_section[Parsed: BaseModel](kind: type[Parsed], key: str, values: Any) -> Parsed:
    fields: dict[str, Any] = {key: kind}
    section: Parsed = getattr(_parsed(create_model(key, **fields), {key: values}, ()), key)
    return section


def validate(values: dict[str, Any]) -> Config:
    """`parse`, and then what only a run needs: its algorithm, its loss, and keys that fit."""
    config = parse(values)
    _check_sizes(values)
    settings = config.settings
    loss_of(config)
    _check_combinations(config)
    settings.check(config)
    return config


def settings_of(config: Config) -> Settings:
    own = {k: x for k, x in config.loss.options.items() if k in loss_keys(config.algorithm)}
    values = (config.model_extra or {}) | {"loss": own}
    try:
        settings: Settings = _parsed(config.algorithm.Settings, values, Config.model_fields)
    except _UnknownKeyError as error:
        refuse_if_anothers(error.key, config.loss.algorithm)
        raise
    return settings


class _UnknownKeyError(UserError):
    key = ""


def _parsed[Parsed: BaseModel](
    kind: type[Parsed], values: dict[str, Any], other_keys: Iterable[str]
) -> Parsed:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        errors = error.errors()
    first = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    missing = first["type"] == "missing" and not isinstance(first["loc"][-1], int)
    *sections, name = path = _key_path(first["loc"], values, missing)
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        known = reduce(getitem, sections, values) if sections else {*values, *other_keys}
        unknown = _UnknownKeyError(f"{key} is not a key.\n{suggest(name, set(known) - {name})}")
        unknown.key = key
        raise unknown
    if missing:
        raise UserError(f"{key} is missing.\nAdd +{key}=VALUE.")
    if first["type"] == "model_type":
        raise UserError(
            f"{key} is a section, not a value.\nSet one of its keys, as {key}.KEY=VALUE."
        )
    reasons = [
        item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        for item in errors
        if item["loc"][: len(path)] == first["loc"][: len(path)]
    ]
    reason = ", or ".join(dict.fromkeys(reasons))
    raise UserError(f"{key}={first['input']} is not possible: {reason}.")


def _key_path(location: tuple[int | str, ...], values: Any, missing: bool) -> list[str]:
    """The config keys in pydantic's location, which also names list indices and union members."""
    path = []
    for part in location:
        if not isinstance(values, dict) or (part not in values and not missing):
            break
        path.append(str(part))
        values = values.get(part)
    return path


def _check_sizes(values: Any, key: str = "") -> None:
    if isinstance(values, dict):
        for name in values.keys() - {"kwargs", "wrappers"}:
            _check_sizes(values[name], f"{key}.{name}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            _check_sizes(value, key)
    elif isinstance(values, int | float) and 3e38 < abs(values) < math.inf:
        raise UserError(f"{key}={values} is not possible: it is too large for float32.")


def _check_exploration(config: Config) -> None:
    section = config.exploration
    constants, scheduled = exploration_of(config)[1]
    epsilon = scheduled.get("epsilon", [(0, constants.get("epsilon", 0))])
    if is_built_in(section) and not all(0 <= value <= 1 for _, value in epsilon):
        raise UserError("exploration.epsilon must be at most 1, and not negative.")


def _check_combinations(config: Config) -> None:
    name, traits, exploration = config.loss.algorithm, config.traits, config.exploration
    if not traits.needs_env and not config.settings.data_source:
        raise UserError(
            f"loss={name} needs demonstrations: add data.source=, with a file, a folder or a "
            "Minari id.\nTo make some from a trained run: "
            "torchpolicy record RUN --dataset mine/demo-v0 --episodes 25"
        )
    if traits.explores:
        _check_exploration(config)
    elif exploration.target != SAMPLING or exploration.options:
        if not traits.needs_env:
            raise UserError(f"exploration has no effect with loss={name}, which takes no steps.")
        raise UserError(
            f"exploration={exploration.target.rpartition('.')[2]} cannot work with loss={name}, "
            "which must learn from its own samples.\n"
            "Use exploration=sample with no settings, and raise loss.entropy_coeff."
        )
    for key in filter(config.eval.asks_for, ("video", "env", "stop_at", "patience")):
        if not config.eval.episodes:
            raise UserError(f"eval.{key} has no effect with eval.episodes=0. Remove one of them.")
        if key in ("stop_at", "patience") and config.eval.every == 0:
            raise UserError(
                f"eval.{key} has no effect with eval.every=0, which evaluates only at the end.\n"
                "Add eval.every=STEPS."
            )
    if isinstance(config.env.processes, int) and config.env.backend != "async":
        raise UserError("env.processes has no effect without env.backend=async. Remove it.")
    if config.engine == "ray" and not traits.has_workers:
        raise UserError(
            f"engine=ray runs A3C's workers, so it has no effect with loss={name}.\n"
            "Remove it. To spread a2c, ppo or bc over machines, start them with torchrun."
        )
    schedule, model = config.schedule, config.model
    used = {"constant": set(), "piecewise": {"factors"}}.get(schedule.kind, {"final_factor"})
    if keys := sorted(schedule.model_fields_set - used - {"kind"}):
        raise UserError(
            f"schedule.{keys[0]} has no effect with schedule={schedule.kind}. Remove it."
        )
    if any(factor < 0 for _, factor in schedule.factors):
        raise UserError("schedule.factors must not be negative.")
    if is_built_in(model):
        recurrent_keys = {"core_size", "sequence_length"} & model.model_fields_set
        if model.core is None and (keys := sorted(recurrent_keys)):
            raise UserError(
                f"model.{keys[0]} needs a recurrent model. Add model=lstm or model=gru."
            )
        if model.target == ACTOR_CRITIC and (keys := sorted(model.options)):
            raise UserError(
                f"model.{keys[0]} is not a key.\n{suggest(keys[0], ModelConfig.model_fields)}"
            )
