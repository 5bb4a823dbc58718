"""What a call from Python gives a run, beside its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchpolicy.errors import UserError
from torchpolicy.training.callbacks import Callback


@dataclass(frozen=True)
class Given:
    env: Callable[[], Any] | None = None
    eval_env: Callable[[], Any] | None = None
    callbacks: Sequence[Callback] = ()
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, make in {"env": self.env, "eval_env": self.eval_env}.items():
            if make is not None and not callable(make):
                raise UserError(
                    f"{name}= takes a function that makes an env: {name}=lambda: MyEnv()."
                )
        if wrong := [each for each in self.callbacks if not isinstance(each, Callback)]:
            raise UserError(
                f"callbacks= holds {wrong[0]!r}.\n"
                "Give instances of torchpolicy.Callback's subclasses: callbacks=[MyCallback()]."
            )

    def names(self) -> dict[str, str]:
        """What a report can tell runs apart by, since a config holds none of these."""
        given = {"env": [self.env], "eval_env": [self.eval_env], "callbacks": self.callbacks}
        names = {
            key: [getattr(x, "__name__", type(x).__name__) for x in each if x is not None]
            for key, each in given.items()
        }
        return {key: ",".join(each) for key, each in names.items() if each}


NOTHING = Given()
