"""Fits a dynamics model to a replay, and measures how far it can be trusted."""

from typing import Any

import numpy as np
import torch

from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.model import DynamicsModel
from torchpolicy.devices import moved
from torchpolicy.experience.replay import Replay
from torchpolicy.fastpath import Mode
from torchpolicy.losses.interface import Loss
from torchpolicy.policy.learner import Learner
from torchpolicy.policy.objective import Objective
from torchpolicy.policy.updater import Optimization, Updater
from torchpolicy.runs import checkpoints
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Tensors, as_tensors

MOST_VALIDATED = 2048  # rows, so that a fit takes no longer as the replay grows
ERROR_STEPS = 10
UPDATES_AT_ONCE, LAST_RATE = 500, 0.05  # a fit ends at this share of its learning rate
ROWS_FOR_AN_UPDATE, LONGEST_FIRST_FIT = 10, 20_000
_BOOKKEEPING = ("episode_start", "previous", "held_out")


class _DynamicsObjective(Objective):
    model: DynamicsModel

    def evaluate(self, inputs: Tensors, skipped: frozenset[str]) -> tuple[Loss, Tensors]:
        return (self.model.loss(inputs).mean(), {}), {}


class ModelFitter(Stateful):
    def __init__(self, dynamics: Dynamics, replay: Replay, mode: Mode) -> None:
        self._dynamics, self._replay, self._observed = dynamics, replay, 0
        assert isinstance(dynamics.model, DynamicsModel)
        self._fit = [0, 0]  # the updates at which the last fit began, and ends
        self.model, self._config = model, config = dynamics.model, dynamics.model.config
        optimization = Optimization(
            "dynamics.optimizer", config.optimizer, config.grad_clip, uses_every_parameter=True
        )
        updater = Updater(model, optimization)
        updater.optimizer  # noqa: B018 - refuses bad settings now
        rows = np.zeros(config.members * config.batch_size, int)
        columns = replay.columns.items()
        self._batch = {name: column[rows] for name, column in columns if name not in _BOOKKEEPING}
        self.learner = Learner(
            _DynamicsObjective(model, model), updater, mode, as_tensors(self._batch), [None]
        )

    @property
    def is_behind(self) -> bool:
        """Whether a fit is unfinished, or there has been none."""
        return self.learner.updates < max(self._fit[1], 1)

    def fit(
        self, rng: np.random.Generator, timestep: int, recency: float = 1.0
    ) -> dict[str, float]:
        """A long one takes several calls, so that a run can stop between them. A `recency` above
        1 favours the newer steps, as `Ring.draw` does."""
        replay, config, learner = self._replay, self._config, self.learner
        if learner.updates >= self._fit[1]:
            for_data = min((replay.size - self._observed) // ROWS_FOR_AN_UPDATE, LONGEST_FIRST_FIT)
            self._fit = [learner.updates, learner.updates + max(config.updates, for_data)]
            self._observe()
        training, losses, (first, end) = replay.where("held_out", False), [], self._fit
        # Each member draws its own rows.
        size = config.members * config.batch_size
        for update in range(learner.updates, min(learner.updates + UPDATES_AT_ONCE, end)):
            rows = training[(rng.power(recency, size) * len(training)).astype(int)]
            for name, array in self._batch.items():
                replay.columns[name].take(rows, axis=0, out=array, mode="clip")
            lr = config.optimizer.lr * (1 - (1 - LAST_RATE) * (update - first) / (end - first))
            gradient = learner.gradient(timestep)
            learner.updater.apply(gradient.flat, timestep, lr)
            losses += gradient.statistics

        statistics = {"train_loss": float(np.mean(losses[len(losses) // 2 :]))}
        held_out = rng.permutation(replay.where("held_out"))[:MOST_VALIDATED]
        if len(held_out):
            statistics |= self._validate(held_out) | self._multi_step_error(held_out)
        seen = rng.integers(replay.size, size=MOST_VALIDATED)
        disagreement = self.model.predict(as_tensors(replay.rows(seen)))["disagreement"]
        statistics["disagreement"] = disagreement.mean().item()
        self.model.usual_disagreement.copy_(disagreement.quantile(0.95).clamp(min=1e-6))
        return {f"dynamics/{name}": value for name, value in statistics.items()}

    def _observe(self) -> None:
        replay = self._replay
        new = moved(as_tensors(replay.rows(slice(self._observed, None))), self.model.device)
        if "reward" in self._dynamics.functions:  # which the guards must go by
            new["rewards"] = self._dynamics.call("reward", new)
            self._dynamics.check({"reward": new["rewards"].numpy(force=True)})
        self.model.observe(new)
        self._observed = replay.size

    def _validate(self, held_out: np.ndarray) -> dict[str, float]:
        """Also picks the elites."""
        rows = as_tensors(self._replay.rows(np.tile(held_out, self._config.members)))
        with torch.no_grad():
            losses, elites = self.model.loss(rows), self.model.elites
        elites.copy_(losses.argsort(stable=True)[: len(elites)])
        return {"validation_loss": losses.mean().item()}

    def _multi_step_error(self, last: np.ndarray) -> dict[str, float]:
        """Follows the real actions for ERROR_STEPS steps, up to each of the rows `last`."""
        columns, states = self._replay.columns, self.model.states
        paths = last[columns["known"][last]][None]
        for _ in range(ERROR_STEPS - 1):
            earlier = columns["previous"][paths[0]]
            if not (earlier >= 0).any():  # the episodes are all shorter
                break
            paths = np.concatenate([earlier[None], paths])[:, earlier >= 0]
        if not paths.size:
            return {}
        imagined: Tensors = {}
        for rows in paths:
            real = moved(as_tensors(self._replay.rows(rows)), self.model.device)
            outputs = self.model.predict(real | imagined)
            imagined = {name: outputs[NEXT + name] for name in states.leaves}
        error = states.features(imagined) - states.features(real, NEXT)
        return {"multi_step_error": error.square().mean().sqrt().item()}

    def state(self) -> dict[str, Any]:
        return {
            "weights": checkpoints.snapshot(self.model.state_dict()),
            "optimizer": self.learner.updater.state(),
            "updates": self.learner.updates,
            "observed": self._observed,
            "fit": self._fit,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.model.set_weights(state["weights"])
        self._fit = state.get("fit", [0, 0])
        self.learner.updater.load_state(state["optimizer"])
        self._observed, self.learner.updater.updates = state["observed"], state["updates"]
