"""A saved config with overrides on top. Each override is applied, or refused by name."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from torchpolicy.config import composition
from torchpolicy.config.flat import flatten
from torchpolicy.config.hydra_errors import explained
from torchpolicy.config.targets import is_built_in, is_redefined
from torchpolicy.config.trust import EVERYTHING, WATCHING, Origin
from torchpolicy.config.validation import parse, validate
from torchpolicy.errors import UserError, suggest

# Anything else would not fit the saved weights, optimizer state or episodes.
_MAY_CHANGE = (
    *("total_steps", "optimizer.lr", "grad_clip", "schedule", "loss", "eval", "checkpoint"),
    *("log_every", "threads", "compile", "device", "engine", "rank_timeout", "exploration"),
    *("env.replay_on_resume", "env.log_info", "callbacks", "tracker"),
)
# A held-out env is fixed, since the best return so far is of that one.
_FIXED = ("loss._target_", "loss.algorithm", "eval.env")


def run_named_in(overrides: Sequence[str]) -> str | None:
    texts = [each for each in overrides if each.startswith("resume=")]
    if not texts or texts[-1] == "resume=null":
        return None
    text = texts[-1].removeprefix("resume=")
    if not text:
        raise UserError("resume= is empty.\nGive the run directory that training printed.")
    # As it stands, unless it is quoted: a shell completes paths without Hydra's grammar in mind.
    return str(parse_overrides(texts[-1:])[0].value()) if text[0] in "'\"" else text


def is_trusted(overrides: Sequence[str]) -> bool:
    given = parse_overrides([each for each in overrides if composition.key_of(each) == "trust"])
    return bool(given) and composition.is_true("trust", given[-1].value())


def make_job(
    saved: dict[str, Any], choices: dict[str, Any], overrides: list[str], path: Path, origin: Origin
) -> composition.Job:
    origin.check(config := parse(saved), *EVERYTHING)
    settings = config.settings
    # With the keys that were added after the run was started.
    added = config.model_dump(mode="json", by_alias=True, include={"eval", "callbacks", "tracker"})
    values, choices = copy.deepcopy(saved | added), {"tracker": None} | choices
    overrides = [each for each in overrides if composition.key_of(each) not in ("resume", "trust")]
    if flag := next((each for each in overrides if each.startswith("-")), None):
        raise UserError(f"{flag} has no effect with resume: the run has its own config. Remove it.")
    changes: list[str] = []
    # Groups first, as in Hydra, so that `schedule.factors` may come before `schedule=piecewise`.
    for override in sorted(
        parse_overrides(overrides), key=lambda each: each.key_or_group not in choices
    ):
        key, value, before = override.key_or_group, override.value(), copy.deepcopy(values)
        is_own = key == "exploration" and not is_built_in(config.exploration)
        if key == "tracker" and value is None:
            values[key] = choices[key] = None
        elif is_own or (key in ("schedule", "tracker", "exploration") and value != choices[key]):
            with composition.hydra_context(), explained(overrides):
                cfg, _ = composition.compose([f"{key}={value}"])
            values[key], choices[key] = OmegaConf.to_container(cfg[key]), value
        elif key in choices:
            if value != choices[key]:
                raise _refusal(key, path)
        elif key.startswith("hydra."):
            if key != "hydra.run.dir" or Path(str(value)).resolve() != path.resolve():
                raise UserError(f"{key} has no effect: resume continues a run in its own folder.")
        else:
            _set(values, key, value, may_add=override.is_add() or override.is_force_add())
            if is_redefined(flatten(before).get(key), value):
                continue
            is_free = _is_under(key, *_MAY_CHANGE, *settings.may_change)
            if values != before and (_is_under(key, *_FIXED, *settings.fixed) or not is_free):
                raise _refusal(key, path)
        if values != before:
            changes.append(override.input_line)
    composition.refuse_unused(values, {*map(composition.key_of, changes)})
    settings.fill(values, config.total_steps)
    typed = {composition.key_of(each) for each in overrides}
    origin.check(parse(values), *(key for key in WATCHING if key not in typed))
    return composition.Job(validate(values), path, changes, choices, None, origin.trusted)


def _is_under(key: str, *sections: str) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def parse_overrides(overrides: list[str]) -> list[Any]:
    with explained(overrides):
        parsed = OverridesParser.create().parse_overrides(overrides)
    for each in parsed:
        if each.is_sweep_override() or each.is_delete():
            raise UserError(f"{each.input_line} cannot be used with a saved run. Give one value.")
    return parsed


def _set(values: dict[str, Any], key: str, value: Any, may_add: bool) -> None:
    *sections, name = key.split(".")
    section: Any = values
    for each in sections:
        section = section.get(each) if isinstance(section, dict) else None
    if not isinstance(section, dict) or (name not in section and not may_add):
        known = section if isinstance(section, dict) else values
        raise UserError(f"{key} is not a key of this run.\n{suggest(name, known)}")
    section[name] = value


def _refusal(key: str, path: Path) -> UserError:
    return UserError(
        f"{key} cannot change when a run is resumed.\n"
        f"Remove it, or start a new run from this policy with init_from={path}."
    )
