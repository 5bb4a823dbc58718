"""Behaviour cloning: epochs over a dataset, stopped early on held-out episodes.

Its steps are samples.
"""

import logging
import math
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.cloning import demonstrations
from torchpolicy.algorithms.minibatches import check_sequences_fit, near_equal_parts
from torchpolicy.config import settings
from torchpolicy.config.schema import Config
from torchpolicy.config.targets import is_built_in
from torchpolicy.data import splitting
from torchpolicy.data.dataset import Dataset, check_unchanged, checksum
from torchpolicy.data.settings import DataSource
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.seeding import (
    Stream,
    derive_seed,
    global_random_state,
    restore_global_random_state,
)
from torchpolicy.spaces.leaves import Arrays, Spaces, as_tensors

log = logging.getLogger(__name__)
DEFAULT_UPDATES, MOST_VALIDATIONS = 10_000, 100


class Data(DataSource):
    validation_ratio: float = Field(0.0, ge=0, lt=1)
    patience: PositiveInt | None = None


class CloningSettings(settings.Settings):
    data: Data
    minibatch_size: PositiveInt | None = None
    epochs: PositiveInt | None = None  # until the dataset's size is known

    # Not the minibatch's size, since a run finds its place in an epoch by counting updates.
    may_change: ClassVar[tuple[str, ...]] = "epochs", "data.patience", "data.source"
    fixed: ClassVar[tuple[str, ...]] = ("total_steps",)
    unused: ClassVar[tuple[str, ...]] = (
        *fixed,
        "env.reward_clip",
        "env.log_info",
        "model.normalize_values",
    )
    length: ClassVar[str] = "epochs"

    def check(self, config: Config) -> None:
        check_sequences_fit(config, self.minibatch_size)

    def workload(self, config: Config) -> settings.Workload:
        rows = config.total_steps // (self.epochs or 1)
        rows = min(self.minibatch_size or rows, rows)
        # Compiling saves half as much on an update with no critic.
        return settings.Workload(config.total_steps / rows / 2, rows)


class Epochs:
    """The minibatches of any epoch. They follow from the seed, so resuming needs only a count."""

    def __init__(self, dataset: Dataset, config: Config, recurrent: bool) -> None:
        self._seed, self._recurrent = config.seed, recurrent
        seed = derive_seed(config.seed, Stream.VALIDATION)
        self.training, self.validation = splitting.split(
            dataset, config.settings.data.validation_ratio, seed
        )
        rows, longest = int(self.training[:, 1].sum()), int(self.training[:, 1].max())
        self._size = min(config.settings.minibatch_size or rows, rows)
        self._steps = min(config.model.sequence_length or 32, self._size)
        # Few enough lanes that each is long enough to get through the longest episode.
        self.lanes = max(1, min(self._size // self._steps, rows // longest))
        self.first = self.minibatches(0)
        self.samples = sum(part.size for part in self.first)

    def minibatches(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, epoch))
        if self._recurrent:
            return list(splitting.windows(self.training, self.lanes, self._steps, rng))
        rng.shuffle(rows := splitting.rows_of(self.training))
        return near_equal_parts(rows, self._size)


class Cloning(Algorithm):
    Settings = CloningSettings
    traits = settings.Traits(
        needs_env=False, unit="samples", trains_critic=False, validates=True, data_parallel=True
    )

    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        """The number of epochs, and the samples that schedules and progress count."""
        assert dataset is not None
        recurrent = bool(config.model.core)
        if not is_built_in(config.model):
            recurrent = TorchPolicy(spaces, config).is_recurrent()
        each = Epochs(dataset, config, recurrent)
        epochs = config.settings.epochs or splitting.epochs_for(DEFAULT_UPDATES, len(each.first))
        return {"epochs": epochs, "total_steps": epochs * each.samples}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, network = self.policy, self.policy.network
        dataset, ranks = setup.dataset, setup.ranks
        assert dataset is not None
        self._epochs = epochs = Epochs(dataset, self.config, policy.is_recurrent())
        self._batch = demonstrations.to_batch(dataset, policy)
        if not any(normalizer.count for normalizer in network.normalizers.values()):
            demonstrations.fit_normalizers(network, self._batch, splitting.rows_of(epochs.training))
        self._checksum = checksum(dataset.episode_start, *(x.numpy() for x in self._batch.values()))
        ranks.check_same("dataset", self._checksum)

        self._ranks, self._lanes = ranks, np.arange(epochs.lanes)[ranks.part_of(epochs.lanes)[0]]
        self._state = network.initial_state(epochs.lanes)  # carried from one window to the next
        inputs = self._batch | as_tensors(self._state)
        inputs |= {"state_rows": torch.from_numpy(self._lanes)} if self._state else {}
        self._size = len(dataset)
        self._learner = self.learner_on(inputs, [self._own(rows)[0] for rows in epochs.first])
        self._epoch, self._minibatches = 0, epochs.first
        self._patience = self.settings.data.patience or max(self.settings.epochs // 4, 5)
        self._best_loss: float | None = None
        self._best_epoch = 0
        self._best_weights: Arrays = {}
        if not len(epochs.validation):
            log.info("No episode is held out, so the last weights count as the best.")

    def _own(self, rows: np.ndarray) -> tuple[np.ndarray | None, float]:
        own, share = self._ranks.part_of(len(rows))
        return None if rows[own].shape == (self._size,) else rows[own], share

    def released(self) -> Arrays:
        """Those with the best validation loss; until there is one, the newest."""
        return self._best_weights or self.policy.get_weights()

    @property
    def stopped_early(self) -> bool:
        epoch, position = divmod(self.updates, len(self._minibatches))
        if position or self._best_loss is None:
            return False
        return epoch - self._best_epoch >= self._patience and self._validates_after(epoch)

    def _validates_after(self, epochs: int) -> bool:
        total = self.settings.epochs
        return epochs % math.ceil(total / MOST_VALIDATIONS) == 0 or epochs == total

    def advance(self) -> None:
        epoch, position = divmod(self.updates, len(self._minibatches))
        if epoch != self._epoch:
            self._epoch, self._minibatches = epoch, self._epochs.minibatches(epoch)
        rows = self._minibatches[position]
        outputs = self._learner.step(self.steps, *self._own(rows)).outputs
        ends_epoch = position + 1 == len(self._minibatches)
        for state, name in zip(
            self._state.values(), self.policy.network.state_outputs, strict=True
        ):
            state[self._lanes] = 0 if ends_epoch else outputs[name].numpy()
        self.steps += rows.size
        if ends_epoch and len(self._epochs.validation) and self._validates_after(epoch + 1):
            self._validate(epoch + 1)

    def _validate(self, epochs: int) -> None:
        scores = demonstrations.validate(self.policy.network, self._batch, self._epochs.validation)
        scores = self._ranks.broadcast(scores)  # rounding must not make one rank stop alone
        self.tally.add(tuple(scores), list(scores.values()))
        loss = float(scores["validation/loss"])
        if self._best_loss is None or loss < self._best_loss:
            self._best_loss, self._best_epoch = loss, epochs
            self._best_weights = self.policy.get_weights()

    def results(self) -> dict[str, Any]:
        return {
            "epochs": self.updates // len(self._minibatches),
            "best_epoch": self._best_epoch,
            "validation_loss": self._best_loss,
        }

    def summary(self, result: dict[str, Any]) -> list[str]:
        if self._best_loss is None:
            return []
        after = f"after epoch {self._best_epoch} of {result['epochs']}"
        return [f"Best validation loss: {self._best_loss:.4g}, {after}"]

    def state(self) -> dict[str, Any]:
        """Its own, since it is the same for any number of ranks."""
        for lanes, theirs in self._ranks.gather((self._lanes, self._state)):
            for name, state in self._state.items():
                state[lanes] = theirs[name][lanes]
        return {
            "checksum": self._checksum,
            "model_state": self._state,
            "best": [self._best_loss, self._best_epoch, self._best_weights],
            "random": self._ranks.gather(global_random_state(self.policy.device)),  # for dropout
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        check_unchanged(state["checksum"], self._checksum)
        for name, saved in state["model_state"].items():
            self._state[name][...] = saved
        self._best_loss, self._best_epoch, self._best_weights = state["best"]
        if len(state.get("random", ())) == self._ranks.size:
            restore_global_random_state(state["random"][self._ranks.rank], self.policy.device)
        return None
