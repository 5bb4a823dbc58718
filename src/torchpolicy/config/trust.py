"""The one rule for code that a checkpoint or a dataset names.

A file may name the user's own code, and classes of the kind that each key is for. It may not have
code imported from its own folder, or have any other function of Python or of an installed package
called. What the user has trained with on this machine is remembered, and needs no asking.
"""

import hashlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from torchpolicy.config.schema import Config, EnvConfig, OptimizerConfig, Section, Target
from torchpolicy.config.settings import BUILT_IN
from torchpolicy.config.targets import locate
from torchpolicy.errors import UserError

ACTING, LEARNING = ("model",), ("loss", "optimizer", "hooks")
EVERYTHING = *ACTING, *LEARNING, "env", "exploration", "settings"
WATCHING = "callbacks", "tracker"  # even ours need the user's word, since they send a run's data
# `locate` accepts only subclasses of one base for these, and for optimizers.
_CLASSES = "model", "model.distribution", "hooks"
_BUILT_IN = {"loss": "torchpolicy.losses.", "exploration": "torchpolicy.exploration."}


class _Named(NamedTuple):
    key: str
    name: str
    section: Target | None = None  # None: a module that is only imported


@dataclass(frozen=True)
class Origin:
    """Where a config was read from."""

    path: Path | str
    folder: Path | None  # what came with it
    trusted: bool = False

    @classmethod
    def of_run(cls, path: Path, trusted: bool) -> "Origin":
        """`path` is a run directory or a checkpoint file."""
        whole = path.expanduser().resolve()
        if whole.is_dir():
            return cls(path, whole, trusted)
        if whole.parent.name == "checkpoints" and whole.stem in ("latest", "best"):
            return cls(path, whole.parents[1], trusted)
        among_own_files = Path.cwd().is_relative_to(whole.parent)
        return cls(path, None if among_own_files else whole.parent, trusted)

    def check(self, config: Config, *groups: str) -> None:
        self._check(_named_in(config, groups))

    def check_env(self, env: EnvConfig, given: EnvConfig) -> None:
        """Leaves out what the user has `given` too."""
        self._check([x for x in _named_in_env(env) if x not in [*_named_in_env(given)]])

    def _check(self, named: Iterable[_Named]) -> None:
        if self.trusted:
            return
        for each in named:
            if not _record(each).exists() and (reason := self._objection(each)):
                raise UserError(
                    f"{self.path} names {each.name} as its {each.key}, {reason}.\n"
                    "If you trust where it came from, add trust=true to train, --trust to the "
                    "other commands, or trust=True in Python."
                )

    def _objection(self, named: _Named) -> str | None:
        for module, file in _modules(named.name):
            if module not in sys.modules:
                if _is_inside(file, self.folder) or self._is_in_the_package_of(module, file):
                    return f"which would run {file}, a file that came with it"
                if module in sys.stdlib_module_names or module.endswith("__main__"):
                    return "which is no module for that"
        if (
            named.section is None
            or named.key in _CLASSES
            or isinstance(named.section, OptimizerConfig)
        ):
            return None
        if not _may_be_called(named.key, locate(named.key, named.section), named.section):
            if named.key in WATCHING:
                return "which could send the run's data elsewhere"
            return "and that function is not one of your own"
        return None

    def _is_in_the_package_of(self, module: str, file: Path) -> bool:
        """As when a sweep comes in one folder with its code."""
        depth = module.count(".") + (file.stem == "__init__")
        if self.folder is None or not depth or _is_installed(file):
            return False
        return self.folder.is_relative_to(file.parents[depth - 1])


def remember(config: Config, run: Path) -> None:
    """Notes the code that a run trains with, as the user's own choice."""
    # Code in the run's folder could be replaced along with it, unless the user works there.
    folder = None if Path.cwd().is_relative_to(run.resolve()) else run.resolve()
    for named in _named_in(config, (*EVERYTHING, *WATCHING)):
        is_stock = named.name.startswith(("torchpolicy.", "torch.optim."))
        is_stock &= named.key not in WATCHING
        if not is_stock and not any(_is_inside(x, folder) for _, x in _modules(named.name)):
            with suppress(OSError):  # such as a home that is read-only
                (record := _record(named)).parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def _record(named: _Named) -> Path:
    files = [file for _, file in _modules(named.name)]
    # A library's function is trusted with those arguments alone; numbers are free to change.
    arguments = _texts(named.section) if files and _is_installed(files[-1]) else []
    digest = hashlib.sha256(repr((named.key, named.name, files, arguments)).encode()).hexdigest()
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "torchpolicy", "trained-with", digest)


def _named_in(config: Config, groups: Collection[str]) -> Iterator[_Named]:
    """One at a time, so that the algorithm is checked before its settings import it."""
    if {"loss", "settings"} & {*groups} and config.loss.algorithm not in BUILT_IN:
        yield _Named("loss.algorithm", config.loss.algorithm)
    for group in groups:
        if group == "env":
            yield from _named_in_env(config.env)
            yield from _named_in_env(config.eval.env.over(config.env))
        elif group == "callbacks":
            yield from (_Named(group, each.target, each) for each in config.callbacks)
        else:
            yield from _targets_in(getattr(config, group), "" if group == "settings" else group)


def _targets_in(section: object, key: str) -> Iterator[_Named]:
    if isinstance(section, Target):
        yield _Named(key, section.target, section)
    if isinstance(section, Section):
        for name in type(section).model_fields:
            yield from _targets_in(getattr(section, name), f"{key}.{name}".lstrip("."))


def _named_in_env(env: EnvConfig) -> Iterator[_Named]:
    if module := (env.id or "").rpartition(":")[0]:
        yield _Named("env.id", module)
    yield from (_Named("env.wrappers", each.target, each) for each in env.wrappers)


def _may_be_called(key: str, found: Any, section: Target) -> bool:
    while isinstance(found, partial):
        found = found.func
    home = getattr(found, "__module__", None) or "builtins"
    if key == "env.wrappers" and isinstance(found, type):
        kinds = gymnasium.Wrapper, gymnasium.vector.VectorWrapper
        # Text can be a path to write to.
        harmless = home.startswith("gymnasium.") and found.__name__ != "RecordVideo"
        if issubclass(found, kinds) and (harmless or not _texts(section)):
            return True
    if key in _BUILT_IN and f"{home}.".startswith(_BUILT_IN[key]):
        return True
    file = getattr(sys.modules.get(home), "__file__", None)
    return home == "__main__" if file is None else not _is_installed(Path(file).resolve())


def _modules(name: str) -> Iterator[tuple[str, Path]]:
    """The modules on the way to a dotted name, with their files. Nothing is imported."""
    parts, search = name.partition(":")[0].split("."), None
    for count, part in enumerate(parts, 1):
        module = ".".join(parts[:count])
        if module in sys.modules:
            file = getattr(sys.modules[module], "__file__", None)
            search = getattr(sys.modules[module], "__path__", None)
        else:
            top = count == 1 and part.isidentifier()
            spec = (
                importlib.util.find_spec(part) if top else PathFinder.find_spec(part, search or [])
            )
            if spec is None:
                return
            file, search = spec.origin, spec.submodule_search_locations
        if file is not None:
            yield module, Path(file).resolve()
        if not (search := list(search or ())):
            return


def _is_inside(file: Path, folder: Path | None) -> bool:
    return folder is not None and file.is_relative_to(folder) and not _is_installed(file)


def _is_installed(file: Path) -> bool:
    homes = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])]
    homes += [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    return any(file.is_relative_to(Path(home).resolve()) for home in homes)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Target):
        value = value.model_extra
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []
