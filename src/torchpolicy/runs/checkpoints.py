"""A checkpoint is one safetensors file: the arrays, and JSON that says where each belongs."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from torchpolicy.errors import UserError
from torchpolicy.files import replacing
from torchpolicy.runs.migrations import MIGRATIONS

FORMAT_VERSION = 2
SUFFIX = ".safetensors"


class Apart(NamedTuple):
    """A large part of a run's state. It gets a file of its own, which only a resume reads."""

    name: str
    tree: dict[str, Any]


def path_in(run_dir: Path, which: str) -> Path:
    return run_dir / "checkpoints" / f"{which}{SUFFIX}"


def find(path: Path, which: str = "latest") -> Path:
    """The checkpoint file of a run directory, or `path` itself if it is a file."""
    if which not in ("latest", "best"):
        raise UserError(f"checkpoint must be 'latest' or 'best', not {which!r}.")
    path = path.expanduser()
    if path.is_file():
        if which == "best" and path.stem != which:
            raise UserError(f"{path} is one checkpoint. For a run's best, give its directory.")
        return path
    if path_in(path, which).is_file():
        return path_in(path, which)
    if not path.is_dir():
        raise UserError(f"{path} does not exist.\nGive the run directory that training printed.")
    if path_in(path, "latest").is_file():
        raise UserError(f"{path} has no best checkpoint, as it was never evaluated. Use 'latest'.")
    if (best := path_in(path, "best")).is_file():
        raise UserError(f"{path} has no latest checkpoint.\nGive its best one: {best}")
    inside = sorted(path.glob(f"*/checkpoints/latest{SUFFIX}"))
    hint = f"Name one run, such as {inside[0].parents[1]}." if inside else "Give a run directory."
    raise UserError(f"{path} holds no checkpoint.\n{hint}")


def load(path: Path, which: str | None = None) -> dict[str, Any]:
    """By default a run's latest checkpoint; if it validates its weights, its best."""
    state = read(find(path, which or "latest"))
    default = state.get("training", {}).get("default")
    return (
        read(find(path, default)) if default and not which and path.expanduser().is_dir() else state
    )


def best_return(run_dir: Path) -> float | None:
    with suppress(UserError):  # there is none, or it is damaged and may be replaced
        return read(find(run_dir, "best")).get("eval_return")
    return None


def export_path(path: Path) -> Path:
    file = path if path.suffix == SUFFIX else path_in(path, "latest")
    if file.is_file() and "training" in read(file):
        raise UserError(f"{file} is what its run would resume from.\nExport to another path.")
    return file


def snapshot(tree: Any) -> Any:
    """A copy whose tensors are NumPy arrays."""
    return _map_arrays(tree, lambda array: array.copy())


def write(path: Path, tree: dict[str, Any]) -> None:
    """What is `Apart` is written first, under a new name, and its older files go last. So
    wherever this is cut short, the checkpoint on disk has the files that it names."""
    kept: dict[str, Path] = {}

    def store_apart(part: Apart) -> dict[str, str]:
        contents = _serialized(part.tree, store_apart)
        kept[part.name] = file = path.with_name(f"{part.name}-{contents[1]['checksum']}{SUFFIX}")
        if not file.exists():
            _save(file, *contents)
        return {"$file": file.name}

    _save(path, *_serialized(tree, store_apart))
    for name, newest in kept.items():
        for file in {*path.parent.glob(f"{name}-*{SUFFIX}")} - {newest}:
            if file.stem.removeprefix(f"{name}-").isdigit():  # and so not a user's copy
                file.unlink()


def _serialized(
    tree: dict[str, Any], store_apart: Callable[[Apart], Any]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    arrays: dict[str, np.ndarray] = {}

    def store(array: np.ndarray) -> dict[str, str]:
        key = str(len(arrays))
        arrays[key] = np.require(array, requirements="C")
        return {"$array": key}

    text = json.dumps(_map_arrays(tree, store, store_apart))
    metadata = {
        "torchpolicy_format": str(FORMAT_VERSION),
        "tree": text,
        "checksum": _checksum(text, arrays),
    }
    return arrays, metadata


def _save(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with replacing(path) as file:
        try:
            mode = file.stat().st_mode
            safetensors.numpy.save_file(arrays, file, metadata)  # with no copy in memory
            file.chmod(mode)  # it makes the file private
        except safetensors.SafetensorError as error:
            raise OSError(str(error).rpartition("error: ")[2]) from error


def read(path: Path, whole: bool = False) -> dict[str, Any]:
    """Read `whole`, it has what was written apart, or None for a file that is not there."""
    damaged = (
        f"{path} is damaged, or is not a torchpolicy checkpoint.\n"
        "Restore it from a copy, or start from the run's other checkpoint with init_from=FILE."
    )
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        version = int(metadata["torchpolicy_format"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise UserError(damaged) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, newer than this torchpolicy's "
            f"{FORMAT_VERSION}.\nUpgrade torchpolicy."
        )
    text = metadata.get("tree", "")
    if version < 1 or metadata.get("checksum") != _checksum(text, arrays):
        raise UserError(damaged)

    def filled(node: dict[str, Any]) -> Any:
        if "$file" in node and whole:
            return _read_apart(path.with_name(Path(node["$file"]).name))
        return arrays[node["$array"]] if "$array" in node else node

    tree: dict[str, Any] = json.loads(text, object_hook=filled)
    for older in range(version, FORMAT_VERSION):
        MIGRATIONS[older](tree)
    return tree


def _read_apart(file: Path) -> dict[str, Any] | None:
    try:
        return read(file) if file.exists() else None
    except (UserError, OSError) as error:
        raise UserError(
            f"{file} is damaged, or cannot be read.\n"
            "Restore it from a copy, or delete it to resume without it."
        ) from error


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for key, array in sorted(arrays.items()):
        total = zlib.crc32(array.data, zlib.crc32(f"{key}{array.dtype}".encode(), total))
    return str(total)


def _map_arrays(
    tree: Any, function: Callable[[np.ndarray], Any], apart: Callable[[Apart], Any] | None = None
) -> Any:
    if isinstance(tree, Apart):
        return apart(tree) if apart else Apart(tree.name, _map_arrays(tree.tree, function))
    if isinstance(tree, dict):
        if not all(isinstance(key, str) for key in tree):  # JSON would turn them into text
            raise UserError(f"a saved dict needs text as its keys, but has {[*tree]!s:.60}.")
        return {key: _map_arrays(value, function, apart) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_map_arrays(value, function, apart) for value in tree]
    if hasattr(tree, "detach"):  # a tensor; the process that launches a sweep never imports torch
        return function(tree.numpy(force=True))
    if isinstance(tree, np.ndarray):
        return function(tree)
    return tree.item() if isinstance(tree, np.generic) else tree
