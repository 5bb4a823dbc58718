"""Writes that a crash or a full disk cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchpolicy.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only if the block succeeds."""
    # A name that TensorBoard and globs skip, with the suffix that encoders go by.
    temporary = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.touch()
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"could not write {path}: {error.strerror or error}.\n"
            "Check the folder and its free space. Any earlier file of that name is intact."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write_bytes(content)
