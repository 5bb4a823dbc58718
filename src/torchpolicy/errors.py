"""The errors that the command line shows without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NoReturn


class UserError(ValueError):
    """Bad input or a failure outside this package. The message names the cause and the fix."""

    def exit(self) -> NoReturn:
        raise SystemExit(f"error: {self}")


class DivergedError(UserError):
    """The weights are no longer worth saving."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. It is saved by the time that this reaches a caller."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else all of them."""
    names = sorted(known)
    nearest = get_close_matches(word, names, n=1, cutoff=0.7)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(
        f"{what} needs the '{extra}' extra.\n"
        f"In the torchpolicy checkout, run `make setup` or `pip install '.[{extra}]'`."
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
