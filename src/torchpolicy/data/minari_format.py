"""Reads and writes Minari datasets, through the `minari` library."""

import dataclasses
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Text
from torch.utils._pytree import tree_leaves

from torchpolicy.config.references import PREFIX
from torchpolicy.data.dataset import Dataset, check_size
from torchpolicy.errors import UserError, missing_extra, suggest
from torchpolicy.spaces.leaves import Leaves, Spaces
from torchpolicy.spaces.masks import MASK

log = logging.getLogger(__name__)
_OWN_ENV = "torchpolicy_env"  # a metadata key: an EnvSpec cannot describe every wrapper


def read_minari(source: str) -> Dataset:
    try:
        stored = _open(source)
        return _read(stored, source)
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"cannot read {source}: {error}") from error
    except (OSError, KeyError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"{source} is not a whole Minari dataset: {error}\nDownload or record it again."
        ) from error


def _open(source: str) -> Any:
    minari, path = _minari(), Path(source).expanduser()
    for folder in (path / "data", path, minari.storage.get_dataset_path(source) / "data"):
        if (folder / "metadata.json").is_file():
            metadata = json.loads((folder / "metadata.json").read_text())
            if not isinstance(metadata, dict):
                raise ValueError("its metadata.json holds no object")
            if not {"observation_space", "action_space"} <= set(metadata):
                # Minari would find them out by calling whatever the dataset names as its env.
                raise UserError(f"{source} does not list its spaces.\nSave it with a newer Minari.")
            return minari.MinariDataset(folder)
    local = list(minari.list_local_datasets())
    raise UserError(
        f"data.source={source} is no file, dataset folder or local Minari id.\n"
        f"{suggest(source, local) + ' ' if local else ''}"
        f"For a public dataset, first run `minari download {source}`."
    )


def _read(stored: Any, source: str) -> Dataset:
    total = stored.total_steps
    if not total:
        raise UserError(f"{source} is empty: there is nothing to learn from.")
    observed, kept = stored.observation_space, None
    if isinstance(observed, Dict):
        texts = [key for key, space in observed.items() if isinstance(space, Text)]
        if 0 < len(texts) < len(observed):
            log.warning("The policy will not see %s, which is text.", ", ".join(texts))
            kept = [key for key in observed if key not in texts]
            observed = Dict({key: observed[key] for key in kept})
    spaces = Spaces(observed, stored.action_space)
    Leaves("obs", spaces.observation)  # refuses an unsupported space, with the advice for it
    groups = Leaves("", spaces.observation), Leaves("", spaces.action)
    row_bytes = sum(x.nbytes for group in groups for x in group.zeros(1).values())
    check_size(source, total * row_bytes)
    dataset = Dataset({}, {}, np.zeros(total, bool), np.zeros(total, np.float32), spaces=spaces)
    dataset.terminated, dataset.kept_entries = np.zeros(total, bool), kept
    finals: dict[str, list[np.ndarray]] = {key: [] for key in groups[0]}
    masks, row = [], 0
    for episode in stored.iterate_episodes():
        steps = len(episode.rewards)
        for name, leaves in zip(dataset.names, groups, strict=True):
            arrays = getattr(dataset, name)
            for key, leaf in leaves.items():
                values = np.asarray(leaf.pick(getattr(episode, name)))
                if key not in arrays:
                    arrays[key] = np.empty((total, *values.shape[1:]), values.dtype)
                lengths = (steps, steps + 1) if name == "observations" else (steps,)
                if len(values) not in lengths or values.shape[1:] != arrays[key].shape[1:]:
                    raise UserError(
                        f"{name}{key} of episode {episode.id} has shape {values.shape}, but the "
                        f"episode has {steps} steps of shape {arrays[key].shape[1:]}."
                    )
                if not np.can_cast(values.dtype, arrays[key].dtype):
                    arrays[key] = arrays[key].astype(np.result_type(arrays[key], values))
                arrays[key][row : row + steps] = values[:steps]
                if len(values) > steps > 0:
                    finals[key].append(values[steps].copy())
        mask = (episode.infos or {}).get(MASK)
        # With only T entries, an episode's infos follow its actions and lack the first mask.
        if isinstance(mask, np.ndarray) and len(mask) == steps + 1:
            masks.append(mask[:steps])
        assert dataset.rewards is not None
        dataset.rewards[row : row + steps] = np.ravel(episode.rewards)
        dataset.terminated[row : row + steps] = np.ravel(episode.terminations)
        dataset.episode_start[row : row + min(steps, 1)] = True
        row += steps
    if row != total:
        raise ValueError(f"it has {row} of its {total} steps")
    dataset.masks = np.concatenate(masks) if sum(map(len, masks)) == total else None
    if all(len(rows) == dataset.episode_start.sum() for rows in finals.values()):
        dataset.final_observations = {key: np.stack(rows) for key, rows in finals.items()}
    metadata = stored.storage.metadata
    if _OWN_ENV in metadata:
        dataset.env = json.loads(metadata[_OWN_ENV])
    elif spec := metadata.get("eval_env_spec") or metadata.get("env_spec"):
        spec = json.loads(spec)
        dataset.env, dataset.all_wrappers = _env_config(spec), spec.get("additional_wrappers")
    folder = Path(stored.storage.data_path).resolve()
    dataset.folder = folder.parent if folder.name == "data" else folder
    return dataset


def _env_config(spec: dict[str, Any]) -> dict[str, Any]:
    """By its id, never by its entry point, which could name any function."""
    module = str(spec.get("entry_point")).partition(":")[0]
    kwargs = {k: v for k, v in (spec.get("kwargs") or {}).items() if k != "render_mode"}
    registered = gymnasium.registry.get(spec["id"])
    if spec.get("max_episode_steps") or (registered and registered.max_episode_steps):
        kwargs["max_episode_steps"] = spec.get("max_episode_steps") or -1
    env_id = spec["id"] if registered else f"{module}:{spec['id']}"
    return {"id": env_id, "kwargs": kwargs, "wrappers": []}


def added_wrappers(dataset: Dataset, registered: EnvSpec | None) -> list[dict[str, Any]]:
    """Those that the dataset's env had beyond the ones that its id brings."""
    theirs, ours = dataset.all_wrappers or [], registered.additional_wrappers if registered else ()
    recorded = [(each["entry_point"], each["kwargs"]) for each in theirs]
    brought = [(x.entry_point, json.loads(json.dumps(x.kwargs, default=repr))) for x in ours]
    if recorded[: len(ours)] != brought:
        raise UserError("it is registered with other wrappers here than when it was recorded.")
    if name := next((name for name, given in recorded[len(ours) :] if given is None), None):
        raise UserError(
            f"the arguments of its wrapper {name} were not recorded.\nGive them in env.wrappers."
        )
    return [{"_target_": name, **arguments} for name, arguments in recorded[len(ours) :]]


def write_minari(
    dataset_id: str,
    episodes: Iterator[dict[str, Any]],
    spaces: Spaces,
    spec: EnvSpec | None,
    env_config: dict[str, Any],
    algorithm: str,
) -> Path:
    """Takes each episode as the fields of Minari's `EpisodeBuffer`, one in memory at a time."""
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UserError(
            f"{dataset_id} is not a Minari id.\nWrite it like hopper/expert-v0; a namespace "
            "needs two letters or more."
        ) from None
    try:
        path: Path = minari.storage.get_dataset_path(dataset_id)
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename}: {error.strerror}.\nSet MINARI_DATASETS_PATH."
        ) from error
    if path.exists():
        raise UserError(
            f"the dataset {dataset_id} exists already, in {path}.\n"
            f"Raise its version, or run `minari delete {dataset_id}`."
        )
    described: gymnasium.Env = gymnasium.Env()
    described.observation_space, described.action_space = spaces.observation, spaces.action
    # The spec would hold the values of any environment variables, which may be secrets.
    described.spec = None if PREFIX in json.dumps(env_config) else _portable_spec(spec)
    try:
        root = minari.storage.get_dataset_path()
        # Written aside and then moved, so that a kill leaves no part of a dataset under its id.
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as aside:
            with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=aside), warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".* is (set to )?None")  # optional metadata
                with_room = _with_room_for(
                    episodes, Path(aside), Path(aside, dataset_id, "data/main_data.hdf5")
                )
                stored = minari.create_dataset_from_buffers(
                    dataset_id,
                    (minari.data_collector.EpisodeBuffer(**fields) for fields in with_room),
                    env=described,
                    algorithm_name=algorithm,
                    jpeg_encoding=False,  # which is lossy
                )
                if env_config["id"] is not None:
                    stored.storage.update_metadata({_OWN_ENV: json.dumps(env_config)})
            namespace = dataset_id.rpartition("/")[0]
            if namespace and namespace not in minari.namespace.list_local_namespaces():
                minari.namespace.create_namespace(namespace)
            Path(aside, dataset_id).rename(path)
    except OSError as error:
        raise UserError(
            f"could not write {path}: {error.strerror or error}.\n"
            "Check its free space, or set MINARI_DATASETS_PATH."
        ) from error
    return path


def _with_room_for(
    episodes: Iterator[dict[str, Any]], folder: Path, file: Path
) -> Iterator[dict[str, Any]]:
    """HDF5 can abort the process on a full disk, so a trial file meets that first."""
    for episode in episodes:
        size = 2 * sum(np.asarray(x).nbytes for x in tree_leaves(episode)) + 2**17
        written = file.stat().st_size if file.exists() else 0
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.seek(written)  # against a limit on a file's size
            while size > 0:
                size -= trial.write(bytes(min(size, 2**20)))
        yield episode


def _portable_spec(spec: EnvSpec | None) -> EnvSpec | None:
    """What lets Minari's `recover_environment` work, if the env can be described in JSON."""
    if spec is None or spec.id not in gymnasium.registry:
        return None
    entry_point = gymnasium.registry[spec.id].entry_point
    if isinstance(entry_point, type):
        entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
    spec = dataclasses.replace(spec, entry_point=entry_point, order_enforce=True)
    try:
        spec.to_json()
    except (TypeError, ValueError):
        return None
    return spec


def _minari() -> ModuleType:
    try:
        import h5py  # noqa: F401 - Minari would ask for it later
        import minari
    except ImportError:
        raise missing_extra("a Minari dataset", "minari") from None
    return minari
