"""From `data.source` to a `Dataset`."""

from pathlib import Path

from gymnasium import spaces

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.minari_format import read_minari
from torchpolicy.data.npz_format import read_npz
from torchpolicy.errors import UserError


def read(source: str, observation_space: spaces.Space | None) -> Dataset:
    """The env's space, if it is known already, settles what a file's axes mean."""
    path = Path(source).expanduser()
    if path.is_file():
        return read_npz(path, observation_space)
    if path.suffix == ".npz":
        raise UserError(f"data.source={source} does not exist.\nCheck the path.")
    return read_minari(source)


def absolute(source: str) -> str:
    """So that a run can be resumed from any folder."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
