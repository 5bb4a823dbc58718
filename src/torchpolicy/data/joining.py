"""Several files or episodes as one dataset."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace

from torchpolicy.data.dataset import Dataset, Growing
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Arrays

_NESTED = "observations", "actions", "next_observations", "final_observations"
_PLAIN = "episode_start", "rewards", "masks", "terminated"


def joined(where: object, parts: Iterable[tuple[str, Dataset]]) -> Dataset:
    """Each part has a name, and begins a new episode. One is held at a time."""
    growing, first, unclear, rows = Growing(where), None, None, 0
    offsets: list[int] = []
    places: list[tuple[str, Callable[[int], str] | None]] = []
    for name, part in parts:
        columns = _columns(part)
        shapes, wanted = {key: x.shape[1:] for key, x in columns.items()}, growing.shapes()
        if places and shapes != wanted:
            key = next(k for k in shapes | wanted if shapes.get(k) != wanted.get(k))
            found = (f"of shape {x[key]}" if key in x else "missing" for x in (shapes, wanted))
            raise UserError(
                f"{key} is {next(found)} in {name}, but {next(found)} in {places[0][0]}.\n"
                "Save every episode alike, and keep other files elsewhere."
            )
        if first and _names(part) != _names(first):
            raise UserError(
                f"the columns chosen in {name} are {', '.join(_names(part))}, but in "
                f"{places[0][0]} {', '.join(_names(first))}.\nName each one in data.columns."
            )
        growing.add(columns)
        offsets.append(rows)
        places.append((name, part.locate))
        first = first or replace(part, observations={}, actions={})
        rows, unclear = rows + len(part), unclear or part.unclear_endings
    if first is None:
        raise UserError(f"{where} is empty: there is nothing to learn from.")

    def locate(row: int) -> str:
        index = bisect_right(offsets, row) - 1
        (name, own), row = places[index], row - offsets[index]
        return own(row) if own else f"row {row} of {name}"

    arrays = growing.arrays()
    for field in _NESTED:
        group = {k.removeprefix(field): x for k, x in arrays.items() if k.startswith(field)}
        setattr(first, field, group or None)
    for field in _PLAIN:
        setattr(first, field, arrays.get(field))
    marked = first.marks_episodes or len(places) > 1
    return replace(first, marks_episodes=marked, unclear_endings=unclear, locate=locate)


def _names(part: Dataset) -> list[str]:
    roles = (role for role in part.entries if role.startswith(_NESTED))
    return [name.casefold() for role in roles for name in part.entries[role]]


def _columns(part: Dataset) -> Arrays:
    nested = {name + k: x for name in _NESTED for k, x in (getattr(part, name) or {}).items()}
    return nested | {name: x for name in _PLAIN if (x := getattr(part, name)) is not None}
