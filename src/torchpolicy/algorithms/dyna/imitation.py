"""Supervised updates of the policy, toward a plan's actions and values."""

import numpy as np

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.devices import moved
from torchpolicy.experience.replay import Replay
from torchpolicy.losses.interface import Loss
from torchpolicy.policy.learner import Learner
from torchpolicy.policy.network import Network
from torchpolicy.policy.objective import Objective
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors

MINIBATCH = 256


class _Likelihood(Objective):
    module: Network

    def evaluate(self, inputs: Tensors, skipped: frozenset[str]) -> tuple[Loss, Tensors]:
        network, inputs = self.module, moved(inputs, self.module.device)
        (logits, value, _), distribution = network(inputs), network.distribution
        loss = -distribution.log_prob(logits, distribution.from_env(inputs, "action")).mean()
        loss = loss + (value - network.value_normalizer(inputs["returns"])).square().mean() / 2
        return (loss, {}), {}


class Imitation:
    def __init__(self, algorithm: Algorithm, replay: Replay) -> None:
        policy = algorithm.policy
        network = policy.network
        names, rows = [*network.env_inputs, *network.actions], np.zeros(MINIBATCH, int)
        self._batch = {name: replay.columns[name][rows] for name in names}
        self._batch["returns"] = np.zeros(MINIBATCH, np.float32)
        objective, mode = _Likelihood(policy.model, network), algorithm.setup.modes.acting
        self.learner = Learner(objective, policy.updater, mode, as_tensors(self._batch), [None])

    def step(self, columns: Arrays, rows: np.ndarray, timestep: int, lr: float) -> None:
        for name, array in self._batch.items():
            array[...] = columns[name][rows]
        gradient = self.learner.gradient(timestep)
        self.learner.updater.apply(gradient.flat, timestep, lr)
