"""An algorithm: what it declares, what the loop asks of it, and what it gets for free."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from torchpolicy.algorithms.fine_tuning import Trials
from torchpolicy.algorithms.gate import Gate
from torchpolicy.config import settings as declared
from torchpolicy.config.schema import Config
from torchpolicy.data.dataset import Dataset
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import DivergedError, Interrupted, UserError
from torchpolicy.experience.collecting import needed_columns, open_rollout
from torchpolicy.experience.controller import Expert
from torchpolicy.experience.rollout import Context, Rollout
from torchpolicy.fastpath import Mode, Modes
from torchpolicy.policy.learner import Learner, Rows
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.ranks import ALONE, Ranks
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs import checkpoints
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.runs.stateful import Stateful
from torchpolicy.seeding import derive_seed, global_random_state, restore_global_random_state
from torchpolicy.spaces.leaves import Arrays, Spaces, Tensors

_OWN_STATE = "gate", "ranks", "workers", "rollout", "torch", "numpy", "python", "cuda"


@dataclass
class Setup:
    """What an algorithm is built from."""

    policy: TorchPolicy
    source: EnvSource | None
    modes: Modes
    dataset: Dataset | None = None
    device: torch.device = CPU
    ranks: Ranks = ALONE
    stop: StopRequest = field(default_factory=StopRequest)
    steps: int = 0
    saved: dict[str, Any] | None = None  # what `load_state` will get, on a resume
    start: dict[str, Any] | None = None  # the same of `init_from`, if that learned from its data
    stream: tuple[int, ...] = ()  # sets its random numbers apart from those of other processes
    expert: Expert | None = None  # what `data.expert` names


class Algorithm(ABC):
    """Trains the policy that it was built with, in place. Building it does all the start-up."""

    Settings: ClassVar[type[declared.Settings]] = declared.Settings
    traits: ClassVar[declared.Traits] = declared.Traits()

    def __init__(self, setup: Setup) -> None:
        self.setup, self.policy, self.config = setup, setup.policy, setup.policy.config
        self.settings: Any = self.config.settings
        self.steps, self.tally = setup.steps, Tally()
        self.pause_at = 0  # the loop's next stop, for an algorithm that would not return by itself
        self._rollouts: list[Rollout] = []
        self._learners: list[Learner] = []
        self.gate: Gate | None = None
        self.trials: Trials | None = None
        if self.config.fine_tune is not None and self.config.fine_tune.trial_episodes:
            self.gate = Gate(self.policy)
            self.trials = Trials(self.policy, self.gate)

    @abstractmethod
    def advance(self) -> None:
        """Does a little more training, and adds to `steps`."""

    def parts(self) -> dict[str, Stateful]:
        """What must be saved, restored and closed, beside the policy, `steps` and rollouts."""
        return {}

    def _every_part(self) -> dict[str, Stateful]:
        parts = dict(self.parts())
        for name, part in parts.items():
            if not isinstance(part, Stateful) or name in _OWN_STATE:
                raise UserError(
                    f"{type(self).__name__}.parts() cannot hold {name}: {type(part).__name__}.\n"
                    f"Give a Stateful, such as Attributes, under a name other than {_OWN_STATE}."
                )
        return parts | {f"rollout{index or ''}": x for index, x in enumerate(self._rollouts)}

    # What it can build with.

    def seed(self, purpose: int, *path: int) -> int:
        return derive_seed(self.config.seed, purpose, *self.setup.stream, *path)

    def rollout_context(self, *columns: str) -> Context:
        setup, needed = self.setup, needed_columns(self.config, *columns)
        # One rank cannot leave a rollout alone.
        stop = setup.stop if setup.ranks.size == 1 else StopRequest()
        return Context(self.policy, setup.modes, setup.ranks, stop, self.tally, needed)

    def new_rollout(self, *columns: str) -> Rollout:
        """In the run's envs, with the loss's columns and these. It needs `RolloutSettings`."""
        assert self.setup.source is not None
        index = len(self._rollouts)

        def seed(purpose: int, *path: int) -> int:  # a second one must not repeat the first
            return self.seed(purpose, *path, 0, index) if index else self.seed(purpose, *path)

        self._rollouts.append(open_rollout(self.rollout_context(*columns), self.setup.source, seed))
        return self._rollouts[-1]

    def learner_on(self, batch: Tensors, minibatches: Iterable[Rows] = ()) -> Learner:
        """Each call gives a learner of its own. They share the loss and the optimizer."""
        parts = self.policy.objective, self.policy.updater, self.setup.modes.learning
        self._learners.append(Learner(*parts, batch, minibatches, self.setup.ranks, self.tally))
        return self._learners[-1]

    # What it may change of the config, before that is final.

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        """Changes the config's `values` for a run that starts from a policy with no critic."""
        return None

    @classmethod
    def go_on_from(cls, values: dict[str, Any], nulls: Collection[str], start: Config) -> None:
        """Changes those of the `values` that were left as `nulls`, to suit `init_from`."""
        return None

    @classmethod
    def rather(cls, config: Config, spaces: Spaces, start: Config | None) -> str | None:
        """Another `loss=` that suits this run better. It is taken if it accepts the overrides."""
        return None

    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        """Top-level values that follow from the env or the data."""
        return {}

    @classmethod
    def suit(cls, values: dict[str, Any], nulls: Collection[str], env: BatchedEnv) -> None:
        """Changes those of a new run's `values` that the user left as `nulls`, to suit its env."""
        return None

    # What the loop asks.

    @property
    def updates(self) -> int:
        return self.policy.updater.updates

    @property
    def mode(self) -> Mode:
        """How its updates really run."""
        return min(learner.mode for learner in self._learners or [self.policy.learner])

    @property
    def busy(self) -> bool:
        """True while collected steps await training. The loop may save, but delays evaluation."""
        return False

    @property
    def stopped_early(self) -> bool:
        return False

    @property
    def validates(self) -> bool:
        """Whether its released weights are the best checkpoint. A held-out env overrules that."""
        return self.traits.validates and not self.config.eval.env.is_held_out

    def released(self) -> Arrays | None:
        """The weights that the run evaluates and gives out, if they are not simply the newest."""
        return None if self.gate is None else self.gate.weights

    def statistics(self) -> dict[str, float]:
        """Means since the last call, by tag."""
        values = means(self.setup.ranks.gather(self.tally.take()))
        for part in self._every_part().values():
            values |= part.statistics()
        return values

    def results(self) -> dict[str, Any]:
        """More entries for result.json."""
        return {} if self.gate is None else {"released_at_step": self.gate.released_at}

    def summary(self, result: dict[str, Any]) -> list[str]:
        """More closing lines."""
        if self.gate is None or (step := self.gate.released_at) == self.steps:
            return []
        return [f"The policy is that of step {step:,}, the last to pass its trial."]

    def set_env_attr(self, name: str, value: Any) -> None:
        assert self.setup.source is not None
        self.setup.source.set_attr(name, value)

    def paused(self) -> AbstractContextManager[None]:
        """The policy does not change inside this block."""
        return nullcontext()

    def finish(self) -> None:
        """Ends any training that goes on between calls of `advance`."""
        return None

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        """After an error: makes its state fit to save, and says whether that is worth doing."""
        if in_advance:
            for part in self._every_part().values():
                part.abandon()
        return isinstance(error, Exception | Interrupted) and not isinstance(error, DivergedError)

    def state(self) -> dict[str, Any]:
        state = {name: part.state() for name, part in self._every_part().items()}
        state |= global_random_state(self.policy.device)
        if self.setup.ranks.size > 1:  # as arrays, or each rank would open every other's GPU
            state = {"ranks": self.setup.ranks.gather(checkpoints.snapshot(state))}
            state["workers"] = self.setup.ranks.workers
        return state if self.gate is None else state | {"gate": self.gate.state()}

    def load_state(self, state: dict[str, Any]) -> str | None:
        """If the run cannot go on exactly as it would have, says why."""
        ranks, states = self.setup.ranks, state.get("ranks", [state])
        if self.gate is not None:
            self.gate.load_state(state["gate"])
        if not ranks.were_saved_in(state):
            return "the episodes of these processes were not saved, so new ones start"
        own = states[ranks.rank]
        reasons = [part.load_state(own[name]) for name, part in self._every_part().items()]
        if "torch" in own:  # after the parts, since bringing envs back may draw from them
            restore_global_random_state(own, self.policy.device)
        return next((reason for each in ranks.gather(reasons) for reason in each if reason), None)

    def close(self) -> None:
        for part in self._every_part().values():
            part.close()
