"""What kind of thing `data.source` names."""

from pathlib import Path

from torchpolicy.errors import UserError


def is_npz(source: str) -> bool:
    """Any file is read as .npz; Minari datasets are folders or ids."""
    path = Path(source)
    if (path.suffix == ".npz" or path.is_absolute()) and not path.exists():
        raise UserError(f"data.source={source} does not exist.\nCheck the path.")
    if (path / "checkpoints").is_dir():
        raise UserError(
            f"data.source={source} is a run, not a dataset.\n"
            f"Make one from it: torchpolicy record {source} --dataset mine/demo-v0"
        )
    return path.is_file()


def absolute(source: str) -> str:
    """So that a run can be resumed from any folder."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
