"""The one place that decides how each part of a run is executed."""

from dataclasses import dataclass
from enum import IntEnum


class Mode(IntEnum):
    EAGER = 0
    REPLAY = 1
    COMPILE = 2


@dataclass(frozen=True)
class Modes:
    """A graph would freeze Python state in a user's code, so that is traced only on request."""

    compile: bool | str = "auto"  # the config's
    users_model: bool = False
    users_loss: bool = False
    is_long: bool = False  # enough to repay a build

    def of(self, users_code: bool, hot: bool = True) -> Mode:
        """Only a `hot` part takes enough of the run's time to be compiled."""
        if self.compile is False or (self.compile == "auto" and users_code):
            return Mode.EAGER
        return Mode.COMPILE if hot and (self.compile is True or self.is_long) else Mode.REPLAY

    def with_model(self, users_code: bool = False, hot: bool = True) -> Mode:
        return self.of(self.users_model or users_code, hot)

    @property
    def acting(self) -> Mode:
        """Outside a rollout."""
        return self.with_model(hot=False)

    @property
    def learning(self) -> Mode:
        return self.with_model(self.users_loss)

    @property
    def learning_on_batches(self) -> Mode:
        """For `learn_on_batch`, whose shapes may change from call to call."""
        return self.with_model(self.users_loss, hot=False)
