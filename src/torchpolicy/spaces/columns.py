"""The names of a step's columns, in rollouts, replays, datasets and a loss's batch alike.

`obs`, `action_mask` and `episode_start` are what was acted on, and `action` is what the env got.
`rewards`, `terminated`, `truncated`, `next_obs`, `next_action_mask` and `info.KEY` are what came of
it. `next_obs` is never the start of another episode. Nested spaces give `obs.KEY` and so on.
"""

from collections.abc import Collection, Iterable

NEXT, INFO = "next_", "info."
OUTCOMES = "rewards", "terminated", "truncated"


def matching(names: Iterable[str], wanted: Collection[str]) -> list[str]:
    """Those that are wanted, or are a leaf of one that is."""
    prefixes = tuple(f"{each}." for each in wanted)
    return [name for name in names if f"{name}.".startswith(prefixes)]


def info_keys(columns: Iterable[str]) -> list[str]:
    return sorted(name.removeprefix(INFO) for name in columns if name.startswith(INFO))
