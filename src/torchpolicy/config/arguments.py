"""From a section's keys to the arguments of its function, as that function's signature wants."""

import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import numpy as np
from pydantic import PositiveInt, PydanticUserError, TypeAdapter, ValidationError

from torchpolicy.config.schema import SAMPLING, Config, SortedPoints, Target
from torchpolicy.config.settings import loss_keys, refuse_if_anothers
from torchpolicy.config.targets import check_arguments, is_built_in, locate, takes
from torchpolicy.errors import UserError
from torchpolicy.schedules import Points, interpolate

_POINTS: TypeAdapter[Any] = TypeAdapter(SortedPoints)
_SCHEDULED = object()


class Arguments(NamedTuple):
    constants: dict[str, Any]
    scheduled: dict[str, Points]

    @property
    def vary(self) -> bool:
        return any(len(points) > 1 for points in self.scheduled.values())

    def at(self, timestep: int) -> dict[str, float]:
        return {name: interpolate(points, timestep) for name, points in self.scheduled.items()}

    def array_at(self, timestep: int) -> np.ndarray:
        return np.array(list(self.at(timestep).values()), np.float32)

    def given(self, values: Any) -> dict[str, Any]:
        """All of them, from a tensor of what `array_at` gave."""
        return self.constants | dict(zip(self.scheduled, values.unbind(), strict=True))


def loss_of(config: Config) -> tuple[Callable[..., Any], Arguments]:
    """The algorithm's keys under `loss`, such as gamma, go only to a function that names them."""
    taken, takes_any = takes("loss", config.loss)
    hidden = loss_keys(config.algorithm) - taken
    given = {k: x for k, x in (config.loss.model_extra or {}).items() if k not in hidden}
    if not takes_any and (names := sorted(given.keys() - taken)):
        refuse_if_anothers(f"loss.{names[0]}", config.loss.algorithm)
    return function_of("loss", Target(_target_=config.loss.target, **given), hidden)


def exploration_of(config: Config) -> tuple[Callable[..., Any], Arguments, int]:
    """And `exploration.hold`, which only a built-in that picks random actions has."""
    given, hold = dict(config.exploration.model_extra or {}), 1
    if is_built_in(config.exploration) and config.exploration.target != SAMPLING:
        hold = _converted("exploration.hold", given.pop("hold", 1), PositiveInt)
    return *function_of("exploration", Target(_target_=config.exploration.target, **given)), hold


def function_of(
    key: str, section: Target, other_keys: Iterable[str] = ()
) -> tuple[Callable[..., Any], Arguments]:
    """The section's other keys are its function's arguments after the first two. Numbers follow a
    schedule, unless the parameter's annotation or default says otherwise."""
    function = locate(key, section)
    check_arguments(key, section, function, 2, other_keys)
    parameters, arguments = inspect.signature(function).parameters, Arguments({}, {})
    for name, value in section.options.items():
        kind = _kind(parameters.get(name), value, function)
        if kind is _SCHEDULED:
            arguments.scheduled[name] = _points(f"{key}.{name}", value, is_built_in(section))
        else:
            arguments.constants[name] = _converted(f"{key}.{name}", value, kind)
    return function, arguments


def _kind(parameter: inspect.Parameter | None, value: Any, function: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    is_pairs = isinstance(value, list) and any(isinstance(x, list | tuple) for x in value)
    if parameter is not None and parameter.annotation is not parameter.empty:
        annotation = parameter.annotation
        with suppress(NameError, AttributeError, TypeError, SyntaxError):  # it stays text
            scope = dict(getattr(inspect.unwrap(function), "__globals__", {}))
            annotation = eval(annotation, scope) if isinstance(annotation, str) else annotation
        is_union = get_origin(annotation) in (Union, UnionType)
        kinds = get_args(annotation) if is_union else (annotation,)
        is_tensor = any(getattr(x, "__name__", x) in ("Tensor", "torch.Tensor") for x in kinds)
        is_absent = value is None and type(None) in kinds
        if (is_tensor and not is_absent) or (is_pairs and float in kinds):
            return _SCHEDULED
        if not isinstance(annotation, str) and annotation is not Any:
            return annotation
    default = None if parameter is None else parameter.default
    if isinstance(default, list | tuple) or (type(default) is int and type(value) is int):
        return type(default)
    return _SCHEDULED if is_number or is_pairs else Any


def _points(key: str, value: Any, built_in: bool) -> Points:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    try:
        points: Points = _POINTS.validate_python([(0, value)] if is_number else value)
    except ValidationError:
        raise UserError(
            f"{key}={value} is not possible: give a number, or (step, value) points with "
            "increasing steps, such as [[0,0.01],[100000,0]]."
        ) from None
    if not all(math.isfinite(x) and (x >= 0 or not built_in) for _, x in points):
        raise UserError(f"{key}={value} must be finite{' and not negative' if built_in else ''}.")
    return points


def _converted(key: str, value: Any, kind: Any) -> Any:
    if kind is bool and not isinstance(value, bool):
        raise UserError(f"{key}={value} is not possible: use true or false.")
    try:
        return TypeAdapter(kind).validate_python(value)
    except PydanticUserError:  # a class of the user's own
        return value
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise UserError(f"{key}={value} is not possible: it {reason}.") from None
