"""Reads .npz files, with D4RL's names or the others that people give the same arrays."""

import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.layouts import dataset_of
from torchpolicy.data.names import Found, find
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError


def read_npz(path: Path, reading: Reading) -> Dataset:
    try:
        with NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            assert file.zip is not None
            sizes = {x.filename.removesuffix(".npy"): x.file_size for x in file.zip.infolist()}
            found = find(path, sizes, partial(_array, file), reading)
            is_imitations = "indices" in file and found.names["terminals"] == "terminal"
            splits = _array(file, "indices") if is_imitations else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise UserError(
            f"{path} is not a whole .npz file: {error}.\nCopy it again, or save it with np.savez."
        ) from error
    if splits is None or found.arrays["terminals"][""].shape != (splits.size + 1,):
        return dataset_of(path, found, reading)
    return _of_imitation(path, found, splits, reading)


def _of_imitation(path: Path, found: Found, splits: np.ndarray, reading: Reading) -> Dataset:
    """The `imitation` library saves the rows at which episodes begin, and whether each ended."""
    rows = len(next(iter(found.arrays["actions"].values())))
    bounds = np.concatenate([[0], splits.ravel(), [rows]])
    if (splits.size and splits.dtype.kind not in "iu") or (np.diff(bounds) <= 0).any():
        raise UserError(f"indices in {path} must be rising rows of its {rows} actions.")
    bounds, (starts, ends) = bounds.astype(int), np.zeros((2, rows), bool)
    starts[bounds[:-1]], ends[bounds[1:] - 1] = True, found.arrays.pop("terminals")[""]
    found.arrays["episode_starts"], found.names["episode_starts"] = {"": starts}, "indices"
    dataset = dataset_of(path, found, reading)
    dataset.marks_episodes, dataset.terminated, dataset.unclear_endings = True, ends, "terminal"
    dataset.infer_terminations()
    return dataset


def _array(file: NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(file[key])
    except (ValueError, MemoryError, OverflowError) as error:  # its header may overstate its size
        if "pickle" not in str(error):
            raise UserError(f"{key} is damaged: {error}.\nSave the file again.") from error
        raise UserError(
            f"{key} is an array of pickled objects, which is never loaded.\nSave plain numbers: "
            f"np.concatenate the episodes, and save a dict's entries as '{key}.KEY'."
        ) from None
