"""Hydra's and OmegaConf's errors, as short ones that name the fix."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from torchpolicy.config.composition import (
    CONF,
    GROUPS,
    OPTIONAL_GROUPS,
    check_headers,
    compose,
    hydra_context,
    key_of,
)
from torchpolicy.config.python_overrides import OPEN_SECTIONS
from torchpolicy.config.settings import refuse_if_anothers
from torchpolicy.errors import UserError, suggest

_SB3_NAMES = {
    **{"learning_rate": "optimizer.lr", "total_timesteps": "total_steps", "n_envs": "env.num_envs"},
    **{"n_steps": "rollout_length", "batch_size": "minibatch_size", "n_epochs": "epochs"},
    **{"clip_range": "loss.clip", "ent_coef": "loss.entropy_coeff", "vf_coef": "loss.value_coeff"},
    **{"max_grad_norm": "grad_clip", "net_arch": "model.hidden", "buffer_size": "replay.capacity"},
    **{"learning_starts": "replay.start", "gradient_steps": "replay.updates_per_step"},
}


@contextmanager
def explained(overrides: Sequence[str], config_dir: Any = None) -> Iterator[None]:
    try:
        check_headers(overrides, config_dir)
        yield
    except YAMLError as error:
        raise _bad_yaml(error) from None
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
            raise _unknown_key(match[1], overrides, config_dir) from None
        if isinstance(error.__cause__, YAMLError):
            raise _bad_yaml(error.__cause__) from None
        lines = [line for line in str(error).splitlines() if line.strip() and "http" not in line]
        hint = "Write each override as KEY=VALUE, and quote values that hold spaces or commas."
        raise UserError("\n".join([*lines[:4], hint])) from None
    except ValueError as error:
        if "Config group override must be" in str(error):
            raise _empty_group(overrides) from None
        if "No trials are completed" not in str(error):  # Optuna's words
            raise
        raise UserError("no trial gave an evaluation return.\nSee why above.") from None


def _bad_yaml(error: YAMLError) -> UserError:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
    where = f"line {mark.line + 1} of {mark.name}" if mark else "a config file"
    return UserError(
        f"{where} is not valid YAML: {problem}.\nIndent with spaces, and give each key once."
    )


def _empty_group(overrides: Sequence[str]) -> UserError:
    groups = [each for each in overrides if key_of(each) in (*GROUPS, *OPTIONAL_GROUPS)]
    wrong = next(
        (x for x in groups if not re.search(r"=(?!null$|true$|false$)[a-z_]", x, re.I)), groups[0]
    )
    return UserError(f"{wrong} is not possible.\nName one of its options, or leave it out.")


def _chosen_loss(overrides: Sequence[str], config_dir: Any) -> str:
    """Which an experiment, or a loss file of the user's own, may have settled."""
    pairs = [x.split("=", 1) for x in overrides if key_of(x) in ("loss", "experiment") and "=" in x]
    with hydra_context():
        cfg, _ = compose([f"{key}={text.partition(',')[0]}" for key, text in pairs], config_dir)
    return str(cfg.loss.algorithm)


def _unknown_key(key: str, overrides: Sequence[str], config_dir: Any) -> UserError:
    loss = "a3c"
    with suppress(HydraException, OmegaConfBaseException):
        loss = _chosen_loss(overrides, config_dir)
    group, _, name = key.partition(".")
    for each in (group, key):
        refuse_if_anothers(each, loss)
    if key.startswith(OPEN_SECTIONS):
        return UserError(f"{key} is a new key.\nPut a plus before it: +{key}=VALUE.")
    known, owners = {*OPTIONAL_GROUPS, *GROUPS}, []
    for file in sorted(CONF.rglob("*.yaml"), reverse=True):
        content: Any = OmegaConf.to_container(OmegaConf.load(file))
        content.pop("defaults", None)
        is_global = file.parent.name in ("conf", "loss")
        keys = set(_dotted(content, "" if is_global else f"{file.parent.name}."))
        known |= keys
        if key in keys and file.parent.name == group:
            owners.append(f"{group}={file.stem}")
    if owners:
        return UserError(f"{key} has no effect here.\nRemove it, or add {' or '.join(owners)}.")
    if key in _SB3_NAMES:
        return UserError(f"{key} is not a key.\nDid you mean {_SB3_NAMES[key]}?")
    known -= {key}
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
