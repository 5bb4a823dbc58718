"""Composes a run's config with Hydra, and applies the precedence that Hydra cannot express."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write
from omegaconf._utils import get_omega_conf_dumper

from torchpolicy.config import references
from torchpolicy.config.flat import flatten
from torchpolicy.config.help import settings_help
from torchpolicy.config.job_names import as_typed, name_jobs_by
from torchpolicy.config.schema import Config, LossConfig, ModelConfig, Target
from torchpolicy.config.settings import algorithm_named, loss_keys
from torchpolicy.config.targets import takes
from torchpolicy.config.validation import validate
from torchpolicy.errors import UserError

# A wheel carries conf/ and experiments/ inside the package; a checkout has them at its top.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]
CONF, EXPERIMENTS = _ROOT / "conf", _ROOT / "experiments"
GROUPS = ("loss", "env", "model", "optimizer", "schedule", "exploration")
OPTIONAL_GROUPS = "experiment", "tracker"
_SET_BY_LOSS = {"optimizer": "lr", "env": "num_envs"}
_DECLARED = {"_target_", "lr", *LossConfig.model_fields, *ModelConfig.model_fields} - {"target"}


@dataclass(frozen=True)
class Job:
    config: Config
    path: Path
    overrides: list[str]
    choices: dict[str, str | None]  # the option taken from each group
    hydra_settings: str | None  # as YAML; a resumed run keeps its first ones
    trusts: bool = False  # never saved, so that no file can say it of itself
    nulls: frozenset[str] = frozenset()  # the keys that were left for the run to choose
    folders: tuple[str, ...] = ()  # of the user's own config files

    def hydra_files(self, config: Config) -> dict[str, str]:
        files = {"config.yaml": _as_yaml(config.to_dict())}
        if self.hydra_settings is not None:
            files["hydra.yaml"] = self.hydra_settings
            files["overrides.yaml"] = OmegaConf.to_yaml(self.overrides)
        return files


def register() -> None:
    OmegaConf.register_new_resolver(
        "unique_id", lambda: secrets.token_hex(3), use_cache=True, replace=True
    )
    OmegaConf.register_new_resolver("settings_help", partial(settings_help, CONF), replace=True)
    if not OmegaConf.has_resolver("job_name"):  # or a job of a sweep would unname the next ones
        name_jobs_by([])
    store = ConfigStore.instance()
    for file in EXPERIMENTS.glob("*.yaml"):
        if file.name not in store.repo.get("experiment", ()):
            store.store(file.stem, OmegaConf.load(file), group="experiment", package="_global_")


@contextmanager
def hydra_context() -> Iterator[None]:
    """Hydra on our configs, also inside a program that uses Hydra itself."""
    register()
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def compose(
    overrides: list[str], config_dir: str | PathLike[str] | None = None
) -> tuple[DictConfig, DictConfig]:
    """The job's config, and Hydra's own."""
    if config_dir is not None:
        folder = quote(f"file://{Path(config_dir).expanduser().absolute()}")
        overrides = [*overrides, f"hydra.searchpath=[{folder}]"]
    cfg = hydra.compose("config", overrides, return_hydra_config=True)
    return cfg, cfg.hydra


def make_job(
    cfg: DictConfig,
    settings: Any,
    path: Path,
    env_from_python: bool,
    eval_env_from_python: bool = False,
) -> Job:
    overrides = as_typed(settings.overrides.task)
    typed = {key_of(override) for override in overrides}
    choices = {name: settings.runtime.choices.get(name) for name in (*GROUPS, *OPTIONAL_GROUPS)}
    _refuse_shadowed_files(settings, choices)
    if group := next((each for each in GROUPS if not OmegaConf.is_dict(cfg.get(each))), None):
        raise UserError(
            f"every run needs a {group}.\nChoose one with {group}=NAME, or leave it out."
        )
    cfg = cfg.copy()
    with read_write(cfg), open_dict(cfg):
        if choices["experiment"] is not None and typed & set(GROUPS):
            _let_typed_groups_win(cfg, _without_experiment(settings, choices), typed)
        values = {str(key): _plain(cfg, key) for key in cfg if key != "hydra"}
        _keep_references(values, cfg)
    for name in ("model", "optimizer", "schedule"):  # that group's keys have read them
        values.pop(f"{name}_defaults", None)
    trusts = is_true("trust", values.pop("trust", False))
    algorithm = algorithm_named(values["loss"].get("algorithm"))
    _drop_inherited_arguments(values, typed, loss_keys(algorithm))
    refuse_unused(values, typed)
    has_dataset = isinstance(data := values.get("data"), dict) and data.get("source")
    if has_dataset and algorithm.traits.needs_env and not typed & {"env", "env.id", "experiment"}:
        values["env"]["id"] = None  # the dataset's, rather than the default
    if env_from_python:
        _refuse_beside("env=", "env.", typed)
        values["env"]["id"] = None
    nulls = frozenset(key for key, value in flatten(values).items() if value is None)
    if isinstance(total := values.get("total_steps"), int | float):
        algorithm.Settings.fill(values, total)
    if isinstance(evaluation := values.get("eval"), dict):
        if eval_env_from_python:
            _refuse_beside("eval_env=", "eval.env.", typed)
            evaluation["env"] |= {"id": None, "kwargs": {}, "from_python": True}
        stops = any(evaluation.get(key) is not None for key in ("stop_at", "patience"))
        if stops and evaluation.get("every") == 0 and "eval.every" not in typed:
            evaluation["every"] = None  # the loss's default is to evaluate only at the end
    text = _as_yaml({"hydra": OmegaConf.to_container(settings, enum_to_str=True)})
    folders = tuple(str(each) for each in _folders(settings) if each.resolve() != CONF.resolve())
    path = path.expanduser().absolute()
    return Job(validate(values), path, overrides, choices, text, trusts, nulls, folders)


def _as_yaml(values: dict[str, Any]) -> str:
    """As `OmegaConf.to_yaml`, which would first spend longer on making a node of every value."""
    return yaml.dump(values, Dumper=get_omega_conf_dumper(), allow_unicode=True, sort_keys=False)


def _refuse_beside(argument: str, section: str, typed: set[str]) -> None:
    if keys := sorted(k for k in typed if k == f"{section}id" or k.startswith(f"{section}kwargs")):
        raise UserError(f"{keys[0]} has no effect together with {argument}. Remove one of them.")


def refuse_unused(values: dict[str, Any], typed: set[str]) -> None:
    algorithm = algorithm_named(name := values["loss"].get("algorithm"))
    if keys := sorted(typed & {*algorithm.Settings.unused}):
        why = f", whose length is `{algorithm.Settings.length}`" * (keys[0] == "total_steps")
        raise UserError(f"{keys[0]} has no effect with loss={name}{why}. Remove it.")
    # A sweep may type null for some of its jobs.
    lacks_data = flatten(values).get("data.source", "") is None and "data.source" not in typed
    keys = sorted(key for key in typed if key.startswith("data."))
    if keys and lacks_data and algorithm.traits.needs_env:
        raise UserError(f"{keys[0]} has no effect without data.source. Add that, or remove it.")


def is_true(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UserError(f"{key}={value} is not possible: use true or false.")
    return value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(text: str) -> str:
    """As a value in Hydra's override grammar."""
    plain = re.fullmatch(r"/[\w./-]*", text, re.ASCII)
    return text if plain else QuotedString(text, Quote.single).with_quotes()


def _plain(cfg: DictConfig, key: Any) -> Any:
    value = cfg[key]
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)


def _keep_references(values: dict[str, Any], cfg: DictConfig) -> None:
    """In the arguments for users' code, puts `${oc.env:NAME}` back in place of the text it gave."""
    unresolved: Any = OmegaConf.to_container(cfg, enum_to_str=True)
    unread = references.unread(_as_yaml({key: unresolved[key] for key in values}))
    if unread is None:
        return

    def restore(given: Any, node: Any, is_argument: bool) -> None:
        for key, value in given.items() if isinstance(given, dict) else enumerate(given):
            has_arguments = isinstance(given, dict) and "_target_" in given
            inside = is_argument or key == "kwargs" or (has_arguments and key not in _DECLARED)
            if isinstance(value, dict | list) and isinstance(node[key], DictConfig | ListConfig):
                restore(value, node[key], inside)
            elif inside and isinstance(value, str) and references.PREFIX in str(node[key]):
                given[key] = node[key]

    restore(values, unread, False)


def _without_experiment(settings: Any, choices: dict[str, str | None]) -> DictConfig:
    """The chosen groups and the typed values alone."""
    groups = [f"{group}={choices[group]}" for group in GROUPS]
    groups += [o for o in settings.overrides.hydra if key_of(o) == "hydra.searchpath"]
    plain = hydra.compose("config", groups)
    with open_dict(plain):
        for override in OverridesParser.create().parse_overrides(as_typed(settings.overrides.task)):
            if override.key_or_group not in choices and not override.is_delete():
                OmegaConf.update(plain, override.key_or_group, override.value(), force_add=True)
    return plain


def _let_typed_groups_win(cfg: DictConfig, plain: DictConfig, typed: set[str]) -> None:
    """Hydra would lay the experiment's values over a group that was chosen on the command line."""
    for group in typed & set(GROUPS) - {"loss"}:
        kept = {key: cfg[group][key] for key in cfg[group] if key == _SET_BY_LOSS.get(group)}
        cfg[group] = OmegaConf.merge(plain[group], kept)
    if "loss" in typed:  # it brings only defaults, so the experiment's values stay where they apply
        for key in set(cfg.loss) - set(plain.loss):
            del cfg.loss[key]
        for key in set(cfg) - set(plain) - {"hydra", *Config.model_fields}:
            del cfg[key]


def _drop_inherited_arguments(values: dict[str, Any], typed: set[str], own: set[str]) -> None:
    """A typed `_target_` should not be handed the arguments of the one that it replaces."""
    for group in ("optimizer", "loss", "exploration"):
        if f"{group}._target_" in typed:
            section, kept = values[group], {"_target_", "lr"}
            if group != "optimizer":
                parameters, takes_any = takes(group, Target.model_validate(section))
                if takes_any:
                    continue
                kept |= {*parameters, *own, "algorithm"}
            kept |= {key.split(".")[1] for key in typed if key.startswith(f"{group}.")}
            values[group] = {key: value for key, value in section.items() if key in kept}


def check_headers(overrides: Sequence[str], config_dir: str | PathLike[str] | None) -> None:
    """Hydra reads a file's package from its first lines, and would blame its keys for a miss."""
    if config_dir is None:
        return
    pairs = [each.lstrip("+").split("=", 1) for each in overrides if "=" in each]
    chosen = [
        (k, x) for k, text in pairs if k in (*GROUPS, *OPTIONAL_GROUPS) for x in text.split(",")
    ]
    for group, option in chosen:
        file = Path(config_dir, group, f"{option.removesuffix('.yaml')}.yaml").expanduser()
        if not file.is_file():
            continue
        try:
            text = file.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise UserError(f"{file} is not in UTF-8.\nSave it as UTF-8, with no BOM.") from None
        is_read = ConfigSource._get_header_dict(text)["package"]
        is_meant = (
            "@package" in text or group == "experiment" or re.search(f"^{group}:", text, re.M)
        )
        if is_meant and not is_read:
            bom = ", and save it as UTF-8 with no BOM" if text.startswith("\ufeff") else ""
            raise UserError(
                f"{file} does not begin with the line `# @package _global_`.\n"
                f"Make that its very first line, above any `---`{bom}."
            )


def _folders(settings: Any) -> list[Path]:
    return [Path(each.path) for each in settings.runtime.config_sources if each.schema == "file"]


def _refuse_shadowed_files(settings: Any, choices: dict[str, str | None]) -> None:
    folders = _folders(settings)
    for group, option in choices.items():
        files = [folder / group / f"{option}.yaml" for folder in folders]
        found = list(dict.fromkeys(file.resolve() for file in files if file.is_file()))
        if len(found) > 1:
            raise UserError(
                f"{found[1]} has the name of a built-in, and would be ignored. Rename it."
            )
