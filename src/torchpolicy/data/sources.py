"""What kind of thing `data.source` names, and the reader for it."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.hdf5_format import read_hdf5
from torchpolicy.data.joining import joined
from torchpolicy.data.names import natural
from torchpolicy.data.npz_format import read_npz
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError, missing_extra

# A file is known by its first bytes; failing that, by its suffix; and any other is taken for CSV.
_FIRST_BYTES = {
    b"PK\x03\x04": "npz",
    b"PAR1": "parquet",
    b"\x89HDF": "hdf5",
    b"\x80": "pickle",
    b"\x93NUMPY": "npy",
    b"\xd0\xcf\x11\xe0": "workbook",
}
_SUFFIXES = {".npz": "npz", ".parquet": "parquet", ".h5": "hdf5", ".hdf5": "hdf5"}
_SUFFIXES |= {".csv": "csv", ".tsv": "csv", ".pkl": "pickle", ".pickle": "pickle"}
_IN_A_ZIP = {"data.pkl": "pickle", "workbook.xml": "workbook", "content.xml": "workbook"}
_REFUSED = {
    "pickle": "a pickle, which is never loaded, since that can run any code.\nIf you trust it, "
    "load it yourself, and save its arrays with np.savez(path, observations=..., actions=...).",
    "npy": "one array.\nSave several with np.savez(path, observations=..., actions=...).",
    "workbook": "a spreadsheet's workbook.\nSave the sheet as CSV UTF-8.",
}


def absolute(source: str) -> str:
    """So that a run can be resumed from any folder."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source


def is_minari(source: str) -> bool:
    """By its id or its folder."""
    path = Path(source)
    if (_suffix(path) in _SUFFIXES or path.is_absolute()) and not path.exists():
        raise UserError(f"data.source={source} does not exist.\nCheck the path.")
    if (path / "checkpoints").is_dir():
        raise UserError(
            f"data.source={source} is a run, not a dataset.\n"
            f"Make one from it: torchpolicy record {source} --dataset mine/demo-v0"
        )
    has_main_data = any((each / "main_data.hdf5").exists() for each in (path, path / "data"))
    is_arrow = (path / "data/metadata.json").exists() or (path / "0/metadata.json").exists()
    return not path.exists() or has_main_data or is_arrow


def read(path: Path, reading: Reading) -> Dataset:
    """Any source but Minari's."""
    if not path.is_dir():
        return _read_file(path, reading)
    if (path / "meta/info.json").is_file():
        _require_arrow()
        from torchpolicy.data.lerobot_format import read_lerobot

        return read_lerobot(path, reading)
    # Not what a system or an open spreadsheet leaves beside them, such as ._a.csv or ~$a.csv.
    files = [x for x in path.glob("[!.~]*") if _suffix(x) in _SUFFIXES and x.is_file()]
    kinds = sorted({*map(_suffix, files)})
    if len(kinds) != 1:
        raise UserError(
            f"{path} holds {' and '.join(kinds) or 'no .npz, .csv, .parquet or .hdf5'} files.\n"
            "Give one file, a folder of episode files of one kind, or a LeRobot or Minari folder."
        )
    files.sort(key=lambda file: natural(file.name))
    return joined(path, ((str(file), _read_part(file, reading)) for file in files))


def _read_part(file: Path, reading: Reading) -> Dataset:
    try:
        return _read_file(file, reading._replace(is_of_a_folder=True))
    except UserError as error:
        if str(file) in str(error):
            raise
        raise UserError(f"in {file}, {error}") from error


def _read_file(path: Path, reading: Reading) -> Dataset:
    kind = _kind(path)
    if kind in _REFUSED:
        raise UserError(f"{path} is {_REFUSED[kind]}")
    if kind == "npz":
        refuse_columns(reading, "a .npz file")
        return read_npz(path, reading)
    if kind == "hdf5":
        return read_hdf5(path, reading)
    _require_arrow()
    from torchpolicy.data.table_format import read_table

    return read_table(path, reading, is_parquet=kind == "parquet")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _kind(path: Path) -> str:
    try:
        with path.open("rb") as file:
            first = file.read(8)
        if first.startswith(b"PK\x03\x04") and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = (name.rpartition("/")[2] for name in archive.namelist())
                return next((_IN_A_ZIP[name] for name in names if name in _IN_A_ZIP), "npz")
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {error}.\nCheck the file.") from error
    by_suffix = _SUFFIXES.get(_suffix(path), "csv")
    return next((x for start, x in _FIRST_BYTES.items() if first.startswith(start)), by_suffix)


def refuse_columns(reading: Reading, what: str) -> None:
    if roles := list(reading.columns.given()):
        raise UserError(f"data.columns.{roles[0]} has no effect on {what}. Remove it.")


def _require_arrow() -> None:
    if find_spec("pyarrow") is None:
        raise missing_extra("a table", "data")
