"""Remembers how each env got where it is, so that a resumed run can take it there again.

Copying or pickling loses the state of MuJoCo, Box2D and ALE envs; repeating the actions does not.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from torchpolicy import plain
from torchpolicy.envs.reading import is_stock, layers
from torchpolicy.fingerprints import fingerprints, first_change
from torchpolicy.spaces.leaves import Leaves

# An env is replayed from its seeded first reset or, once that lies this many steps back, from the
# start of a later episode with the random state that it had then.
SPAN = 2_000
LONGEST = 200_000  # an episode that lasts longer is not replayed


class Journal:
    def __init__(self, actions: Leaves, envs: list[gymnasium.Env], costly_steps: bool) -> None:
        """With `costly_steps`, only the episode in progress is ever replayed."""
        self.is_whole = True  # a replay repeats all that the envs have been through
        self._span = 1 if costly_steps else SPAN
        self._actions, self._leaves, self._envs = actions, list(actions.values()), envs
        self._bytes = [bytearray() for _ in self._leaves]  # [steps, envs, *shape] of each leaf
        self._first = self._now = 0  # the steps that those bytes cover
        self._origins = [0] * len(envs)
        self._random_states: list[Any] = [None] * len(envs)  # at each origin, or its seed
        self._changes: list[list[Any]] = []  # of attributes: the step, the name and the value

    def restarted(self) -> "Journal":
        """For envs that are about to be seeded again. They keep the attributes that were set."""
        new = Journal(self._actions, self._envs, costly_steps=self._span == 1)
        new.is_whole, new._changes = False, [[-1, *change[1:]] for change in self._changes]
        return new

    def record(self, actions: list[np.ndarray]) -> None:
        for log, array in zip(self._bytes, actions, strict=True):
            log += array.tobytes()
        self._now += 1
        if self._now % SPAN == 0:
            oldest = min(self._origins)
            oldest = oldest if self._now - oldest < LONGEST else self._now
            for log in self._bytes:
                del log[: len(log) // (self._now - self._first) * max(oldest - self._first, 0)]
            self._first = max(oldest, self._first)

    def record_attr(self, name: str, value: Any) -> None:
        oldest = min(self._origins)
        settled = {change[1]: change for change in self._changes if change[0] < oldest}
        recent = [change for change in self._changes if change[0] >= oldest]
        self._changes = [*settled.values(), *recent, [self._now, name, plain.encode(value, name)]]

    def attrs_at_origin(self, row: int) -> dict[str, Any]:
        origin = self._origins[row]
        return {name: plain.decode(x) for step, name, x in self._changes if step < origin}

    def episode_ends(self, row: int, seed: int | None) -> None:
        """Call just before the env's reset, with any seed that it will get."""
        if seed is not None or self._now - self._origins[row] >= self._span:
            self._origins[row], self.is_whole = self._now, False
            self._random_states[row] = self._random_state(row) if seed is None else seed

    def rewind(self, row: int) -> dict[str, Any] | None:
        """The arguments of the reset that the env now needs. None: its first one is the origin."""
        if isinstance(state := self._random_states[row], int):
            return {"seed": state}
        if state is not None:
            self._envs[row].unwrapped.np_random.bit_generator.state = state
        return {} if self._origins[row] > 0 else None

    def events(self, row: int) -> Iterator[list[np.ndarray] | tuple[str, Any]]:
        """What the env has been given since its origin: actions as batches of one, and the
        names and values of attributes."""
        logs = [
            np.frombuffer(bytes(log), leaf.space.dtype).reshape(-1, len(self._envs), *leaf.shape)
            for log, leaf in zip(self._bytes, self._leaves, strict=True)
        ]
        for step in range(self._origins[row], self._now + 1):
            yield from ((name, plain.decode(x)) for at, name, x in self._changes if at == step)
            if step < self._now:
                yield [log[step - self._first, row : row + 1] for log in logs]

    def agrees_with(self, state: dict[str, Any]) -> bool:
        return self._current_random_states() == state["current_random_states"]

    def changed_attribute(self, state: dict[str, Any]) -> str | None:
        """One that outlasts a reset, and so was not brought back by a replay of recent steps."""
        for saved, env in zip(state.get("attributes") or (), self._envs, strict=False):
            if name := first_change(saved, _attributes(env)):
                return name
        return None

    def state(self) -> dict[str, Any] | None:
        if min(self._origins) < self._first:
            return None
        return {
            "bytes": [np.frombuffer(bytes(log), np.uint8) for log in self._bytes],
            "steps": [self._first, self._now],
            "changes": self._changes,
            "origins": list(self._origins),
            "random_states": list(self._random_states),
            "current_random_states": self._current_random_states(),
            "attributes": None if self.is_whole else [*map(_attributes, self._envs)],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._bytes = [bytearray(log.tobytes()) for log in state["bytes"]]
        self._first, self._now = state["steps"]
        self._changes = state.get("changes", [])
        self._origins, self._random_states = state["origins"], state["random_states"]
        self.is_whole = not (state.get("attributes") or any(self._origins))

    def _random_state(self, row: int) -> Any:
        # Not through `np_random`, which would give an env that has no generator an unseeded one.
        generator = getattr(self._envs[row].unwrapped, "_np_random", None)
        return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None

    def _current_random_states(self) -> list[str]:
        return [repr(self._random_state(row)) for row in range(len(self._envs))]


def _attributes(env: gymnasium.Env) -> dict[str, int]:
    own = [layer for layer in layers(env) if not is_stock(type(layer))]
    named = {f"{type(x).__name__}.{name}": value for x in own for name, value in vars(x).items()}
    return fingerprints({k: x for k, x in named.items() if not k.endswith("._np_random_seed")})
