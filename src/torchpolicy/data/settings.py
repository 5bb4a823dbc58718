"""The keys that say where a dataset is, and how to read it. conf/dataset.yaml explains them."""

from typing import Annotated, Any, Literal, NamedTuple

from gymnasium import Space
from pydantic import BeforeValidator, Field

from torchpolicy.config.schema import Section


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | dict) else [value]


Names = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
One = Literal[False] | str | None  # False: none, even if a column has the usual name


class Columns(Section):
    """A dict gives the columns of each entry of a Dict space."""

    observations: Names | dict[str, Names] | None = None
    actions: Names | dict[str, Names] | None = None
    next_observations: Names | dict[str, Names] | None = None
    rewards: One = None
    episode: One = None
    env: One = None
    terminals: One = None
    timeouts: One = None

    def given(self) -> dict[str, dict[str, list[str]]]:
        """By role, and then by the key of an array in a `Dataset`."""
        return {
            role: {f".{key}": names for key, names in value.items()}
            if isinstance(value, dict)
            else {"": _as_list(value)}
            for role, value in self.model_dump().items()
            if value
        }


class DataSource(Section):
    source: str | None
    columns: Columns = Columns()
    actions: Literal["auto", "discrete", "continuous"] = "auto"


class Reading(NamedTuple):
    """What a run knows and wants, as a file is read."""

    observation_space: Space | None = None  # if there is an env
    outcomes: bool = False  # the rewards, and the observation that follows each step
    columns: Columns = Columns()
    is_of_a_folder: bool = False
