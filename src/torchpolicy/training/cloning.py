"""Behaviour cloning: epochs over a dataset, stopped early on held-out episodes.

Its steps are samples.
"""

import logging
import math
import zlib
from typing import Any

import numpy as np
import torch

from torchpolicy.config.schema import Config
from torchpolicy.data import splitting
from torchpolicy.data.dataset import Dataset
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.seeding import (
    Stream,
    derive_seed,
    global_random_state,
    restore_global_random_state,
)
from torchpolicy.spaces.leaves import Arrays, as_tensors
from torchpolicy.training import demonstrations, plan
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.gradients import Gradients, near_equal_parts

log = logging.getLogger(__name__)
DEFAULT_UPDATES, MOST_VALIDATIONS = 10_000, 100


class Epochs:
    """The minibatches of any epoch. They follow from the seed, so resuming needs only a count."""

    def __init__(self, dataset: Dataset, config: Config, recurrent: bool) -> None:
        assert config.data is not None
        self._seed, self._recurrent = config.seed, recurrent
        seed = derive_seed(config.seed, Stream.VALIDATION)
        self.training, self.validation = splitting.split(
            dataset, config.data.validation_ratio, seed
        )
        rows, longest = int(self.training[:, 1].sum()), int(self.training[:, 1].max())
        self._size = min(config.minibatch_size or rows, rows)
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

    def sized(self, config: Config) -> Config:
        """With the number of epochs, and the samples that schedules and progress count."""
        default = min(max(math.ceil(DEFAULT_UPDATES / len(self.first)), 5), 1000)
        epochs = config.epochs if "epochs" in config.model_fields_set else default
        return config.model_copy(update={"epochs": epochs, "total_steps": epochs * self.samples})


class Cloning(Algorithm):
    unit = "samples"

    def __init__(
        self,
        policy: TorchPolicy,
        dataset: Dataset,
        epochs: Epochs,
        ranks: Ranks,
        steps: int,
        updates: int,
    ) -> None:
        config, network = policy.config, policy.network
        assert config.data is not None
        self._policy, self._epochs, self.steps, self.updates = policy, epochs, steps, updates
        self._batch = demonstrations.to_batch(dataset, network)
        if not any(normalizer.count for normalizer in network.normalizers.values()):
            demonstrations.fit_normalizers(network, self._batch, epochs.training)
        self._checksum = 0
        for array in (dataset.episode_start, *(x.numpy() for x in self._batch.values())):
            self._checksum = zlib.crc32(array.data, self._checksum)
        ranks.check_same("dataset", self._checksum)

        self._ranks, self._lanes = ranks, _share_of(np.arange(epochs.lanes), ranks)[0]
        self._state = network.initial_state(epochs.lanes)  # carried from one window to the next
        inputs = self._batch | as_tensors(self._state)
        inputs |= {"state_rows": torch.from_numpy(self._lanes)} if self._state else {}
        parts = [_share_of(rows, ranks)[0] for rows in epochs.first]
        self._gradients = Gradients(policy, inputs, parts, plan.update_mode(policy), ranks)
        self._tags, self._tally = (*self._gradients.tags, "grad/global_norm"), Tally()
        self._epoch, self._minibatches = 0, epochs.first
        self._patience = config.data.patience or max(config.epochs // 4, 5)
        self._best_loss: float | None = None
        self._best_epoch = 0
        self._best_weights: Arrays = {}
        if not len(epochs.validation):
            log.info("No episode is held out, so the last weights count as the best.")

    @property
    def mode(self) -> Mode:
        return self._gradients.mode

    @property
    def best_weights(self) -> Arrays:
        """Until something has been validated, the newest."""
        return self._best_weights or self._policy.get_weights()

    @property
    def stopped_early(self) -> bool:
        epoch, position = divmod(self.updates, len(self._minibatches))
        waited = epoch - self._best_epoch >= self._patience and self._best_loss is not None
        return waited and position == 0 and self._validates_after(epoch)

    def _validates_after(self, epochs: int) -> bool:
        total = self._policy.config.epochs
        return epochs % math.ceil(total / MOST_VALIDATIONS) == 0 or epochs == total

    def advance(self, pause_at: int) -> None:
        epoch, position = divmod(self.updates, len(self._minibatches))
        if epoch != self._epoch:
            self._epoch, self._minibatches = epoch, self._epochs.minibatches(epoch)
        rows = self._minibatches[position]
        own, share = _share_of(rows, self._ranks)
        outputs = self._gradients.compute(own, self.steps, share)
        norm = self._policy.updater.apply(outputs["gradient"], self.steps)
        self._tally.add(self._tags, [*outputs["statistics"].tolist(), norm])
        ends_epoch = position + 1 == len(self._minibatches)
        for state, name in zip(
            self._state.values(), self._policy.network.state_outputs, strict=True
        ):
            state[self._lanes] = 0 if ends_epoch else outputs[name].numpy()
        self.steps, self.updates = self.steps + rows.size, self.updates + 1
        if ends_epoch and len(self._epochs.validation) and self._validates_after(epoch + 1):
            self._validate(epoch + 1)

    def _validate(self, epochs: int) -> None:
        scores = demonstrations.validate(self._policy.network, self._batch, self._epochs.validation)
        scores = self._ranks.leaders(scores)  # rounding must not make one rank stop alone
        self._tally.add(tuple(scores), list(scores.values()))
        loss = float(scores["validation/loss"])
        if self._best_loss is None or loss < self._best_loss:
            self._best_loss, self._best_epoch = loss, epochs
            self._best_weights = self._policy.get_weights()

    def statistics(self) -> dict[str, float]:
        return means([self._tally.take()])

    def results(self) -> dict[str, Any]:
        return {
            "epochs": self.updates // len(self._minibatches),
            "best_epoch": self._best_epoch,
            "validation_loss": self._best_loss,
        }

    def state(self) -> dict[str, Any]:
        for lanes, theirs in self._ranks.gather((self._lanes, self._state)):
            for name, state in self._state.items():
                state[lanes] = theirs[name][lanes]
        return {
            "checksum": self._checksum,
            "model_state": self._state,
            "best": [self._best_loss, self._best_epoch, self._best_weights],
            "random": self._ranks.gather(global_random_state(self._policy.device)),  # for dropout
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        if state["checksum"] != self._checksum:
            raise UserError(
                "the dataset has changed since this run was saved.\n"
                "Restore it, or start a new run from this one with init_from."
            )
        for name, saved in state["model_state"].items():
            self._state[name][...] = saved
        self._best_loss, self._best_epoch, self._best_weights = state["best"]
        if len(state.get("random", ())) == self._ranks.size:
            restore_global_random_state(state["random"][self._ranks.rank], self._policy.device)
        return None

    def close(self) -> None:
        pass


def _share_of(units: np.ndarray, ranks: Ranks) -> tuple[np.ndarray, float]:
    """This rank's part of a minibatch and its weight, which is 0 if there is none left for it."""
    first, end = (len(units) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    return units[first : max(end, first + 1)], (end - first) / len(units)
