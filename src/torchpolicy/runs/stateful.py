"""The one interface through which the parts of a run are saved and restored."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
from torch import Tensor

from torchpolicy import plain


class Stateful(ABC):
    @abstractmethod
    def state(self) -> Any:
        """Numbers, text, arrays and tensors, in any nest of lists, and dicts with text as keys."""

    @abstractmethod
    def load_state(self, state: Any) -> str | None:
        """Tensors come back as arrays. If it cannot go on exactly as it would have, says why."""

    def abandon(self) -> None:
        """An error has cut its work short, and it is about to be saved."""
        return None

    def statistics(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        return None


class Attributes(Stateful):
    """Some attributes of an object: numbers, text, arrays and tensors, in dicts, lists, tuples and
    sets. An attribute that is a Counter, a defaultdict or a deque stays one."""

    def __init__(self, owner: object, *names: str) -> None:
        self._owner, self._names = owner, names

    def state(self) -> list[Any]:
        return [plain.encode(getattr(self._owner, name), name) for name in self._names]

    def load_state(self, state: list[Any]) -> None:
        for name, saved in zip(self._names, state, strict=True):
            present, value = getattr(self._owner, name), plain.decode(saved)
            if isinstance(present, Counter | defaultdict | deque):
                present.clear()
                (present.extend if isinstance(present, deque) else present.update)(value)
            elif isinstance(present, Tensor) and isinstance(value, Tensor):
                setattr(self._owner, name, value.to(present.device))
            else:
                setattr(self._owner, name, value)


class RandomStream(Stateful):
    def __init__(self, rng: np.random.Generator) -> None:
        self._bits = rng.bit_generator

    def state(self) -> Any:
        return self._bits.state

    def load_state(self, state: Any) -> None:
        self._bits.state = state
