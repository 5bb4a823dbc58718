"""Turns plain values into a `Config`, or says which key is wrong and what it should be."""

import inspect
import math
from typing import Any

from pydantic import ValidationError

from torchpolicy.config.arguments import Arguments, arguments_for
from torchpolicy.config.schema import (
    SAMPLING,
    Config,
    ModelConfig,
    Target,
    is_cloning,
)
from torchpolicy.config.targets import check_arguments, is_built_in, locate
from torchpolicy.errors import UserError, suggest

_RL = ("dyna", "a3c", "a2c", "ppo")
_ONLY_FOR_DYNA = ("train_set_ratio", "predict_reward", "reward_function", "termination_function")
LOSSES_THAT_TAKE = {
    "workers": ("a3c",),
    "epochs": ("bc", "dyna", "a2c", "ppo"),
    "minibatch_size": ("bc", "dyna", "a2c", "ppo"),
    "rollout_length": _RL,
    "data": ("dyna", "bc"),
    **{f"data.{key}": ("bc",) for key in ("validation_ratio", "patience", "actions")},
    "dynamics": ("dyna",),
    "imagination": ("dyna",),
    "loss.gamma": _RL,
    "loss.gae_lambda": _RL,
    "loss.target_kl": ("dyna", "ppo"),
    **{f"loss.{key}": ("dyna",) for key in _ONLY_FOR_DYNA},
}
_REQUIRED = ("rollout_length", "data", "dynamics", "imagination", "loss.gamma", "loss.gae_lambda")


def parse(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, values)) from None


def validate(values: dict[str, Any]) -> Config:
    """`parse`, and then what only a run needs: a loss that imports, and keys that fit together."""
    if is_cloning(values) and values.get("epochs") is None:  # to be set from the dataset's size
        values = {key: value for key, value in values.items() if key != "epochs"}
    config = parse(values)
    _check_sizes(values)
    _check_function("loss", config.loss)
    _check_combinations(config)
    if config.loss.algorithm == "dyna":
        _check_dyna(config)
    if is_built_in(config.model) and config.model.options:
        name = next(iter(config.model.options))
        raise UserError(f"model.{name} is not a key.\n{suggest(name, ModelConfig.model_fields)}")
    return config


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    first = error.errors()[0]
    missing = first["type"] == "missing" and not isinstance(first["loc"][-1], int)
    *sections, name = path = _key_path(first["loc"], values, missing)
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        known = values[sections[0]] if sections else values
        return f"{key} is not a key.\n{suggest(name, set(known) - {name})}"
    if missing:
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


def _check_function(key: str, section: Target) -> Arguments:
    """A loss or an exploration: its arguments after the first two are the section's other keys."""
    function = locate(key, section)
    check_arguments(key, section, function, given=2)
    return arguments_for(key, section, function)


def _check_sizes(values: Any, key: str = "") -> None:
    if isinstance(values, dict):
        for name in values.keys() - {"kwargs", "wrappers"}:
            _check_sizes(values[name], f"{key}.{name}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            _check_sizes(value, key)
    elif isinstance(values, int | float) and 3e38 < abs(values) < math.inf:
        raise UserError(f"{key}={values} is not possible: it is too large for float32.")


def _check_dyna(config: Config) -> None:
    loss, dynamics, imagination = config.loss, config.dynamics, config.imagination
    assert dynamics is not None and imagination is not None
    constants, scheduled = _check_function("exploration", config.exploration)
    epsilon = scheduled.get("epsilon", [(0, constants.get("epsilon", 0))])
    if is_built_in(config.exploration) and not all(0 <= value <= 1 for _, value in epsilon):
        raise UserError(
            "exploration.epsilon is a probability, so it must be at most 1, and not negative."
        )
    if not loss.predict_reward and loss.reward_function is None:
        raise UserError(
            "loss.predict_reward=false needs a reward function.\n"
            "Add loss.reward_function=MODULE.NAME, which takes (obs, action, next_obs)."
        )
    if loss.predict_reward and loss.reward_function is not None:
        raise UserError(
            "loss.reward_function has no effect while the model predicts the reward.\n"
            "Add loss.predict_reward=false."
        )
    for name in ("reward_function", "termination_function"):
        if (target := getattr(loss, name)) is not None:
            function = locate(f"loss.{name}", target)
            try:
                inspect.signature(function).bind("obs", "action", "next_obs", **target.options)
            except TypeError as error:
                raise UserError(
                    f"{target.target} must take (obs, action, next_obs): {error}."
                ) from None
    if dynamics.elites and loss.train_set_ratio == 1:
        raise UserError("dynamics.elites are picked on held-out steps. Lower loss.train_set_ratio.")
    if (dynamics.elites or 0) > dynamics.members:
        raise UserError(f"dynamics.elites must be at most dynamics.members={dynamics.members}.")
    if any(not 1 <= steps < math.inf for _, steps in imagination.horizon):
        raise UserError("imagination.horizon must be at least 1.")


def _check_combinations(config: Config) -> None:
    algorithm, given = config.loss.algorithm, config.model_fields_set
    given = given | {f"loss.{key}" for key in config.loss.model_fields_set}
    given |= {f"data.{key}" for key in config.data.model_fields_set} if config.data else set()
    taken = inspect.signature(locate("loss", config.loss)).parameters
    given -= {f"loss.{key}" for key in taken} if config.clones else set()
    given -= {"loss.target_kl"} if config.loss.target_kl is None else set()
    for key, losses in LOSSES_THAT_TAKE.items():
        if key in given and algorithm not in losses:
            raise no_effect(key, algorithm)
        if key in _REQUIRED and key not in given and algorithm in losses:
            raise UserError(f"loss={algorithm} needs {key}.\nAdd +{key}=VALUE.")
    if config.clones and not config.has_dataset:
        raise UserError(
            "loss=bc needs demonstrations: add data.source=, with a Minari id or folder or a .npz "
            "file.\nTo make some from a trained run: "
            "torchpolicy record RUN --dataset mine/demo-v0 --episodes 25"
        )
    if config.exploration.target != SAMPLING and config.clones:
        raise UserError("exploration has no effect with loss=bc, which takes no env steps.")
    if config.exploration.target != SAMPLING and algorithm != "dyna":
        name = config.exploration.target.rpartition(".")[2]
        raise UserError(
            f"exploration={name} cannot work with loss={algorithm}, which must "
            "learn from its own samples.\nUse exploration=sample, and raise loss.entropy_coeff."
        )
    for key in config.exploration.options if algorithm != "dyna" else ():
        raise UserError(f"exploration.{key} has no effect with loss={algorithm}. Remove it.")
    if config.eval.video and not config.eval.episodes:
        raise UserError("eval.video has no effect with eval.episodes=0. Remove one of them.")
    if config.engine == "ray" and algorithm != "a3c":
        raise UserError(
            f"engine=ray runs A3C's workers, so it has no effect with loss={algorithm}.\n"
            "Remove it. To spread a2c, ppo or bc over machines, start them with torchrun."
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
    if length and not config.clones and config.rollout_length % length:
        raise UserError(
            f"model.sequence_length={length} must divide rollout_length={config.rollout_length}."
        )
    if length and length > (config.minibatch_size or length):
        raise UserError(f"model.sequence_length={length} must not exceed minibatch_size.")


def no_effect(key: str, algorithm: str) -> UserError:
    instead = f"loss={LOSSES_THAT_TAKE[key][-1]}"
    return UserError(f"{key} has no effect with loss={algorithm}.\nRemove it, or use {instead}.")
