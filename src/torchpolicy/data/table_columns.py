"""Which of a table's columns hold what."""

import re
import shlex
import unicodedata
from pathlib import Path
from typing import NamedTuple

from torchpolicy.config.composition import quote
from torchpolicy.data.names import NAMES, listed, natural
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError

VECTORS = "observations", "actions", "next_observations"
_BY_NAME = {k: NAMES[k] for k in ("rewards", "episode", "terminals", "timeouts", "episode_starts")}
_BY_NAME["env"] = "env", "env_id", "env_index"


class Chosen(NamedTuple):
    role: str
    key: str  # of the array in a `Dataset`
    indices: list[int]
    is_guessed: bool = False  # from its name


def plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def matches(name: str, header: list[str]) -> list[int]:
    """As it is written; or else in any letter case, and with * for any text."""
    if exact := [index for index, cell in enumerate(header) if cell.strip() == name]:
        return exact
    pattern = re.compile(".*".join(map(re.escape, plain(name).split("*"))))
    found = [index for index, cell in enumerate(header) if pattern.fullmatch(plain(cell))]
    return sorted(found, key=lambda index: natural(plain(header[index])))


def choose(path: Path, header: list[str], reading: Reading) -> list[Chosen]:
    given = reading.columns.given()
    if not {"observations", "actions"} <= given.keys():
        raise UserError(
            f"{path} is a table, so say which columns hold what. It has {_listed(header)}.\n"
            f"Add, for example: {_example(header)}"
        )
    chosen = [
        Chosen(role, key, [i for name in names for i in _named(path, role, name, header)])
        for role, group in given.items()
        for key, names in group.items()
    ]
    observed, acted = (
        {index for each in chosen if each.role == role for index in each.indices}
        for role in ("observations", "actions")
    )
    if both := sorted(observed & acted):
        raise UserError(
            f"the column {header[both[0]]} is both an observation and an action.\n"
            "Take it out of one of them in data.columns."
        )
    taken = {index for each in chosen for index in each.indices}
    for role, names in _BY_NAME.items():
        usual = [i for name in names for i in matches(name, header) if i not in taken]
        if usual and getattr(reading.columns, role, None) is None:
            chosen.append(Chosen(role, "", usual[:1], is_guessed=True))
            taken.add(usual[0])
    unread = () if reading.outcomes else ("rewards", "next_observations")
    return [each for each in chosen if each.role not in unread]


def _named(path: Path, role: str, name: str, header: list[str]) -> list[int]:
    found = matches(name, header)
    if not found:
        hint = f"Correct data.columns.{role}, or give the table a header."
        if any("\ufffd" in cell for cell in header):
            hint = "Its header is not in UTF-8: save it as CSV UTF-8."
        raise UserError(f"{path} has no column {name}. It has {_listed(header)}.\n{hint}")
    if len({plain(header[i]) for i in found}) < len(found) or (found[1:] and role not in VECTORS):
        raise UserError(f"{path} has {len(found)} columns named {name}.\nRename all but one.")
    return found


def _listed(header: list[str]) -> str:
    return "the columns " + listed([cell.strip() for cell in header if cell.strip()])


def _example(header: list[str]) -> str:
    usual = {name for names in _BY_NAME.values() for name in names}
    usual |= {"", "t", "time", "timestamp", "date", "step", "index", "frame_index"}
    names = [cell.strip() for cell in header if plain(cell) not in usual]
    names = [name for name in names if not plain(name).startswith("next")]
    actions = [name for name in names if plain(name).startswith("act")] or names[-1:]
    groups = {"observations": [x for x in names if x not in actions], "actions": actions}
    cells = {
        role: [x if re.fullmatch(r"[A-Za-z_][\w.]*", x, re.ASCII) else quote(x) for x in group[:60]]
        for role, group in groups.items()
    }
    return " ".join(shlex.quote(f"data.columns.{k}=[{','.join(x)}]") for k, x in cells.items())
