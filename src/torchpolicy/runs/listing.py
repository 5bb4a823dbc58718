"""Finds the runs under a folder, however they ended, and groups those that differ only in seed."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from torchpolicy.config.flat import flatten, typed_values
from torchpolicy.errors import UserError, first_line

# These do not change what is learned, or only by rounding.
_IGNORED = re.compile(
    r"(seed|name|resume|log_every|threads|compile|device|rank_timeout|checkpoint\..*"
    r"|tracker(\..*)?|eval\.(every|video)|env\.log_info)"
)


@dataclass
class Run:
    path: Path
    status: str = "unfinished"
    reason: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    typed: dict[str, Any] = field(default_factory=dict)  # its overrides
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def env(self) -> str:
        names = self.config.get("env.id"), self.result.get("env"), self.config.get("data.source")
        env = str(next(filter(None, names), ""))
        held_out = self.config.get("eval.env.id")  # it is what the returns are of
        return env if held_out in (None, env) else f"{held_out} (trained on {env})"


def find_runs(folder: Path) -> list[Run]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.\nGive a sweep's folder, or outputs.")
    marks = (file for name in ("train.log", "result.json") for file in folder.rglob(name))
    paths = sorted({file.parent for file in marks}, key=_in_number_order)
    if not paths:
        raise UserError(f"{folder} holds no runs.\nGive a sweep's folder, or outputs.")
    return [read_run(path) for path in paths]


def _in_number_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), str(path))


def read_run(path: Path) -> Run:
    run = Run(path)
    try:
        if (file := path / ".hydra/config.yaml").exists():
            run.config = flatten(
                json.loads(json.dumps(yaml.safe_load(file.read_bytes()), default=str))
            )
            if "env.id" not in run.config:
                return Run(path, "unreadable", "its .hydra/config.yaml is not torchpolicy's")
            overrides = yaml.safe_load((path / ".hydra/overrides.yaml").read_bytes())
            run.typed = typed_values(overrides, run.config)
        if (file := path / "result.json").exists():
            run.result = json.loads(file.read_bytes())
            run.status = str(run.result["status"])
        if run.config:
            run.config |= flatten(run.result.get("from_python", {}), "python.")
        if run.result.get("ranks", 1) > 1 and "samples" not in run.result:
            run.config["ranks"] = run.result["ranks"]  # they multiply the batch
        if run.status == "finished":
            return run if run.config else Run(path, "unreadable", "it has no .hydra/config.yaml")
        log = (path / "train.log").read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        return Run(path, "unreadable", first_line(error))
    _, failed, traceback = re.split(r" Resuming \w+ on ", log)[-1].rpartition("The run failed.")
    if failed and (errors := re.findall(r"^([\w.]+(?:Error|Exception)\b.*)", traceback, re.M)):
        run.status, run.reason = "failed", errors[-1].removeprefix("torchpolicy.errors.UserError: ")
    elif failed:
        run.status, run.reason = "failed", traceback.strip().rpartition("\n")[2]
    elif run.status == "unfinished":
        run.reason = "still running, or killed"
    return run


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """By label: the overrides that vary, and any other settings that it takes to tell two apart."""
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[json.dumps(_settings(run.config), sort_keys=True)].append(run)
    groups = list(by_settings.values())
    by_label = defaultdict(list)
    # A key that only some runs were given shows, for the others, the value that they had.
    keys = dict.fromkeys(key for each in groups for key in each[0].typed)
    shown = [{k: g[0].config[k] for k in keys if k in g[0].config} | g[0].typed for g in groups]
    for label, each in zip(_labels(shown), groups, strict=True):
        by_label[label].append(each)
    named = {}
    for label, alike in by_label.items():
        for more, each in zip(_labels([g[0].config for g in alike]), alike, strict=True):
            named[f"{label} {more}".strip() or ("defaults" if groups[1:] else "all runs")] = each
    return named


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not _IGNORED.fullmatch(key)}


def _labels(members: list[dict[str, Any]]) -> list[str]:
    def same_for_all(key: str) -> bool:
        return all(key in each and each[key] == members[0][key] for each in members)

    return [
        " ".join(f"{k}={x}" for k, x in _settings(each).items() if not same_for_all(k))
        for each in members
    ]
