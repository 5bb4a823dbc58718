"""Off-policy learning with no env: the replay is a dataset. Its steps are samples."""

import math
from typing import Any, ClassVar

from pydantic import PositiveInt

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.off_policy.logged import logged_steps, ring_of
from torchpolicy.algorithms.off_policy.sampling import Sampler, Share, refuse_what_needs_more
from torchpolicy.algorithms.off_policy.scales import Scales
from torchpolicy.algorithms.off_policy.settings import SamplingSettings
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Traits, Workload
from torchpolicy.config.targets import is_built_in, locate
from torchpolicy.data.dataset import Dataset, check_unchanged, checksum
from torchpolicy.data.settings import DataSource
from torchpolicy.data.splitting import epochs_for
from torchpolicy.models import ImplicitActorCritic
from torchpolicy.runs.stateful import Stateful
from torchpolicy.schedules import value_at
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Spaces, as_tensors

DEFAULT_UPDATES, UPDATES_AT_ONCE = 20_000, 20


class OfflineSettings(SamplingSettings):
    data: DataSource
    epochs: PositiveInt | None = None  # until the dataset's size is known

    may_change: ClassVar[tuple[str, ...]] = "epochs", "data.source"
    fixed: ClassVar[tuple[str, ...]] = ("total_steps",)
    unused: ClassVar[tuple[str, ...]] = *fixed, "env.log_info"
    length: ClassVar[str] = "epochs"

    def check(self, config: Config) -> None:
        super().check(config)
        if is_built_in(config.loss):
            locate("model", config.model, ImplicitActorCritic)

    def workload(self, config: Config) -> Workload:
        return Workload(config.total_steps / self.minibatch_size, self.minibatch_size)


class IQL(Algorithm):
    """Its loss, its model and its defaults are named in conf/loss/iql.yaml."""

    Settings = OfflineSettings
    # Its values are those of the data's better actions, so RL fine-tunes it as it does a clone.
    traits = Traits(
        needs_env=False,
        needs_outcomes=True,
        unit="samples",
        trains_critic=False,
        values_actions=True,
    )
    settings: OfflineSettings

    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        assert dataset is not None
        updates = math.ceil(len(dataset) / (size := config.settings.minibatch_size))
        epochs = config.settings.epochs or epochs_for(DEFAULT_UPDATES, updates)
        return {"epochs": epochs, "total_steps": epochs * updates * size}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, settings, network = self.policy, self.settings, self.policy.network
        assert setup.dataset is not None
        refuse_what_needs_more(policy)
        steps = logged_steps(setup.dataset, policy)
        self._checksum = checksum(*steps.values())
        self._per_epoch = (
            self.config.total_steps // (settings.epochs or 1) // settings.minibatch_size
        )
        frame, actions = (
            {k: steps[k][:1] for k in x} for x in (network.env_inputs, network.actions)
        )
        scales = None if setup.saved else Scales(network, 1, settings.least_spread, relabels=False)
        self._ring = ring_of(steps, frame, actions, scales, value_at(settings.loss.gamma, 0))
        seed = self.seed(Stream.MINIBATCHES)
        self._sampler = Sampler(settings, policy, frame, UPDATES_AT_ONCE, seed)
        self._learner = self.learner_on(as_tensors(self._sampler.batch), self._sampler.rows[:1])

    def parts(self) -> dict[str, Stateful]:
        return {"sampler": self._sampler}

    def advance(self) -> None:
        # No draw crosses an epoch's end, so a run that is resumed there draws the same.
        minibatches = self._sampler.rows[: self._per_epoch - self.updates % self._per_epoch]
        gamma = value_at(self.settings.loss.gamma, self.steps)
        self._sampler.fill(len(minibatches), [Share(self._ring, 1.0)], gamma)
        for rows in minibatches:
            self._learner.step(self.steps, rows)
            self.steps += rows.size

    def results(self) -> dict[str, Any]:
        return {"epochs": self.updates // self._per_epoch}

    def state(self) -> dict[str, Any]:
        return super().state() | {"checksum": self._checksum}

    def load_state(self, state: dict[str, Any]) -> str | None:
        check_unchanged(state["checksum"], self._checksum)
        return super().load_state(state)
