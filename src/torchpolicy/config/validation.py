"""Turns plain values into a `Config`, or says which key is wrong and what it should be."""

import inspect
import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from torchpolicy.config.schema import Config, ModelConfig, SortedPoints
from torchpolicy.config.targets import check_arguments, is_built_in, locate
from torchpolicy.errors import UserError, suggest

_RL = ("a3c", "a2c", "ppo")
LOSSES_THAT_TAKE = {
    "workers": ("a3c",),
    "epochs": ("bc", "a2c", "ppo"),
    "minibatch_size": ("bc", "a2c", "ppo"),
    "rollout_length": _RL,
    "data": ("bc",),
    "loss.gamma": _RL,
    "loss.gae_lambda": _RL,
    "loss.target_kl": ("ppo",),
}
_REQUIRED = ("rollout_length", "data", "loss.gamma", "loss.gae_lambda")
_POINTS: TypeAdapter[Any] = TypeAdapter(SortedPoints)


def parse(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, values)) from None


def validate(values: dict[str, Any]) -> Config:
    """`parse`, and then what only a run needs: a loss that imports, and keys that fit together."""
    if values.get("data") and values.get("epochs") is None:  # to be set from the dataset's size
        values = {key: value for key, value in values.items() if key != "epochs"}
    config = parse(values)
    _check_loss(config)
    _check_combinations(config)
    if is_built_in(config.model) and config.model.options:
        name = next(iter(config.model.options))
        raise UserError(f"model.{name} is not a key.\n{suggest(name, ModelConfig.model_fields)}")
    return config


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    first = error.errors()[0]
    *sections, name = path = _key_path(first["loc"], values, first["type"] == "missing")
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        known = values[sections[0]] if sections else values
        return f"{key} is not a key.\n{suggest(name, set(known) - {name})}"
    if first["type"] == "missing":
        return f"{key} is missing.\nAdd +{key}=VALUE."
    reasons = [
        item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        for item in error.errors()
        if item["loc"][: len(path)] == first["loc"][: len(path)]
    ]
    return f"{key}={first['input']} is not possible: {', or '.join(dict.fromkeys(reasons))}."


def _key_path(location: tuple[int | str, ...], values: Any, missing: bool) -> list[str]:
    """The config keys in pydantic's location, which also names list indices and union members."""
    path = []
    for part in location:
        if not isinstance(values, dict) or (part not in values and not missing):
            break
        path.append(str(part))
        values = values.get(part)
    return path


def _check_loss(config: Config) -> None:
    function = locate("loss", config.loss)
    check_arguments("loss", config.loss, function, given=2)
    parameters = inspect.signature(function).parameters
    for name, value in config.loss.options.items():
        kind = parameters[name].annotation if name in parameters else None
        if kind is bool and not isinstance(value, bool):
            raise UserError(f"loss.{name}={value} is not possible: use true or false.")
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if getattr(kind, "__name__", None) == "Tensor" or is_number or isinstance(value, list):
            try:
                _POINTS.validate_python([(0, value)] if is_number else value)
            except ValidationError:
                raise UserError(
                    f"loss.{name}={value} is not possible: give a number, or (step, value) points "
                    "with increasing steps, such as [[0,0.01],[100000,0]]."
                ) from None
    for name, points in config.loss.coefficients.items():
        lowest = 0 if is_built_in(config.loss) else -math.inf
        if not all(isinstance(v, int | float) and lowest <= v < math.inf for _, v in points):
            kind = "finite and not negative" if lowest == 0 else "finite"
            raise UserError(f"loss.{name}={config.loss.options[name]} must be {kind}.")


def _check_combinations(config: Config) -> None:
    algorithm, given = config.loss.algorithm, config.model_fields_set
    given = given | {f"loss.{key}" for key in config.loss.model_fields_set}
    given -= {"loss.target_kl"} if config.loss.target_kl is None else set()
    for key, losses in LOSSES_THAT_TAKE.items():
        if key in given and algorithm not in losses:
            raise no_effect(key, algorithm)
        if key in _REQUIRED and key not in given and algorithm in losses:
            raise UserError(f"loss={algorithm} needs {key}.\nAdd +{key}=VALUE.")
    if config.data is not None and not config.data.source:
        raise UserError(
            "loss=bc needs demonstrations: add data.source=, with a Minari id or folder or a .npz "
            "file.\nTo make some from a trained run: "
            "torchpolicy record RUN --dataset mine/demo-v0 --episodes 25"
        )
    if config.exploration.kind != "sample" and algorithm == "bc":
        raise UserError("exploration has no effect with loss=bc, which takes no env steps.")
    if config.exploration.kind != "sample":
        raise UserError(
            f"exploration={config.exploration.kind} cannot work with loss={algorithm}, which must "
            "learn from its own samples.\nUse exploration=sample, and raise loss.entropy_coeff."
        )
    schedule = config.schedule
    used = {"constant": set(), "piecewise": {"factors"}}.get(schedule.kind, {"final_factor"})
    for key in schedule.model_fields_set - used - {"kind"}:
        raise UserError(f"schedule.{key} has no effect with schedule={schedule.kind}. Remove it.")
    if any(factor < 0 for _, factor in schedule.factors):
        raise UserError("schedule.factors must not be negative.")
    if is_built_in(config.model) and config.model.core is None:
        for key in {"core_size", "sequence_length"} & config.model.model_fields_set:
            raise UserError(f"model.{key} needs a recurrent model. Add model=lstm or model=gru.")
    length = config.model.sequence_length
    if length and config.data is None and config.rollout_length % length:
        raise UserError(
            f"model.sequence_length={length} must divide rollout_length={config.rollout_length}."
        )
    if length and length > (config.minibatch_size or length):
        raise UserError(f"model.sequence_length={length} must not exceed minibatch_size.")


def no_effect(key: str, algorithm: str) -> UserError:
    instead = f"loss={LOSSES_THAT_TAKE[key][-1]}"
    return UserError(f"{key} has no effect with loss={algorithm}.\nRemove it, or use {instead}.")
