"""`Callback`, and the `Run` through which one watches and steers training."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchpolicy import plain
from torchpolicy.config.schema import Config
from torchpolicy.config.targets import check_arguments, locate
from torchpolicy.errors import UserError, suggest

if TYPE_CHECKING:
    from torchpolicy.policy.policy import TorchPolicy
    from torchpolicy.training.loop import Loop

Metrics = dict[str, float]  # by TensorBoard tag


class Callback:
    """Override any of these. They are called in the run's main process, between updates."""

    def __init_subclass__(cls) -> None:
        known = [name for name in vars(Callback) if name.startswith("on_")]
        for name, value in vars(cls).items():
            if (
                (name.startswith("on_") or name == "_on_step")
                and name not in known
                and callable(value)
            ):
                raise UserError(
                    f"{cls.__name__}.{name} would never be called.\n{suggest(name, known)}"
                )

    def on_start(self, run: "Run") -> None:
        """Before training, and again when a run is resumed, with `run.steps` above 0."""

    def on_log(self, run: "Run", metrics: Metrics) -> None:
        """With training's means since the last log."""

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        """With `eval/return` and `eval/length`."""

    def on_scalars(self, run: "Run", step: int, values: Metrics) -> None:
        """With everything that is written to TensorBoard, as a tracker needs it."""

    def on_end(self, run: "Run") -> None:
        """Once the run is saved, however it has ended. `run.result` says how."""


class Run:
    def __init__(self, loop: "Loop", state: dict[str, Any]) -> None:
        self._loop = loop
        self.path: Path = loop.job.path
        self.config: Config = loop.algorithm.config
        self.policy: TorchPolicy = loop.algorithm.policy
        self.state = state  # the callbacks' own; it is saved with every checkpoint
        self.result: dict[str, Any] = {}  # as in result.json, once the run has ended

    @property
    def steps(self) -> int:
        return self._loop.algorithm.steps

    @property
    def env_attrs(self) -> Mapping[str, Any]:
        """What `set_env_attr` has set so far, before a resume too."""
        return self._loop.env_attrs

    def set_env_attr(self, name: str, value: Any) -> None:
        """On every training env, in every process, from its next step. Evaluation's stay."""
        if not self.config.traits.needs_env:
            raise UserError(
                f"set_env_attr has no effect: loss={self.config.loss.algorithm} trains in no env."
            )
        plain.encode(value, f"the env attribute {name}")
        self._loop.set_env_attr(name, copy.deepcopy(value))

    def log(self, values: Mapping[str, float]) -> None:
        """Writes scalars to TensorBoard and any tracker, at the present step."""
        try:
            numbers = {str(tag): float(value) for tag, value in values.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"run.log takes a dict of tags and single numbers: {error}.") from None
        self._loop.write(self.steps, numbers)

    def stop(self) -> None:
        """Ends training early. The run is saved and evaluated, and counts as finished."""
        self._loop.stop_early("a callback")


def build_callbacks(config: Config, objects: Sequence[Callback]) -> list[Callback]:
    """The tracker is first, so that it has started before another callback logs."""
    sections = [("tracker", config.tracker)] if config.tracker else []
    sections += [("callbacks", section) for section in config.callbacks]
    built = []
    for key, section in sections:
        kind = locate(key, section, Callback)
        check_arguments(key, section, kind, given=0)
        built.append(kind(**section.options))
    return [*built, *objects]
