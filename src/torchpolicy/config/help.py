"""The text of `train --help`."""

import re
from pathlib import Path

_INTRODUCTION = """\
Trains an agent. Give overrides as KEY=VALUE, and choose from a group as GROUP=OPTION.

$APP_CONFIG_GROUPS
== The config of this command ==

$CONFIG
== Every key, by the option that brings it ==
"""
_ROOT_TITLES = {"config": "always", "dataset": "a loss with /dataset in its defaults"}


def settings_help(conf: Path) -> str:
    """The config files themselves, which explain their keys."""
    parts = [_INTRODUCTION]
    for file in [conf / "config.yaml", conf / "dataset.yaml", *sorted(conf.glob("*/*.yaml"))]:
        is_root = file.parent == conf
        text = file.read_text().partition("\nhydra:")[0].removeprefix("# @package _global_\n")
        text = re.sub(r"\$\{oc\.select:[\w.]+,(.*)\}", r"\1", text)  # its default
        title = _ROOT_TITLES[file.stem] if is_root else f"{file.parent.name}={file.stem}"
        lines = [f"  {line}" for line in text.splitlines() if line.strip()]
        if not is_root and file.parent.name != "loss":
            lines = [f"  {file.parent.name}:", *(f"  {line}" for line in lines)]
        parts.append("\n".join([f"{title}:", *lines, ""]))
    return "\n".join([*parts, "Hydra's own flags: --hydra-help"])
