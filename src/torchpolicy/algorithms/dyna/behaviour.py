"""A clone of the behaviour in a dataset, which tells how far an action is from those logged."""

import copy
from dataclasses import replace
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from torchpolicy.algorithms.base import Setup
from torchpolicy.algorithms.cloning.algorithm import Cloning
from torchpolicy.config.composition import compose, hydra_context
from torchpolicy.config.schema import Config
from torchpolicy.config.validation import parse
from torchpolicy.devices import moved
from torchpolicy.policy.network import Network
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.leaves import Arrays, Tensors

_OF_BC = ["loss", "data", "epochs", "minibatch_size", "grad_clip", "optimizer"]


def cloned(setup: Setup) -> Arrays:
    """The weights that `loss=bc` gives, with the run's model, seed and dataset."""
    own = setup.policy
    with hydra_context():
        composed = compose(["loss=bc"])[0]
    defaults: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, _OF_BC), resolve=True)
    values = {k: x for k, x in own.config.to_dict().items() if k in Config.model_fields}
    values |= defaults | {"schedule": {"kind": "linear"}, "hooks": None, "groups": {}}
    values["data"]["source"] = own.config.settings.data_source
    config = parse(values | Cloning.complete(parse(values), own.spaces, setup.dataset))
    policy = TorchPolicy(own.spaces, config)
    policy.set_weights(own.get_weights())
    policy.to(own.device)
    cloning = Cloning(replace(setup, policy=policy, saved=None, steps=0))
    while cloning.steps < config.total_steps and not cloning.stopped_early:
        setup.stop.raise_if_stopped()  # a resume clones again
        cloning.advance()
        cloning.tally.rows.clear()
    return cloning.released()


class Behaviour(nn.Module, Stateful):
    usual: Tensor  # 95% of the logged actions are within this log-probability of the best; or 1

    def __init__(self, network: Network, calls_users_code: bool) -> None:
        super().__init__()
        self.network, self.calls_users_code = copy.deepcopy(network), calls_users_code
        self.requires_grad_(False).register_buffer("usual", torch.ones((), device=network.device))

    @torch.no_grad()
    def log_prob(self, rows: Tensors) -> tuple[Tensor, Tensor]:
        """Of the rows' actions, and of the most likely ones."""
        rows, distribution = moved(rows, self.usual.device), self.network.distribution
        logits = self.network(rows)[0]
        samples = distribution.from_env(rows, "action"), distribution.choose(logits, {})
        return distribution.log_prob(logits, samples[0]), distribution.log_prob(logits, samples[1])

    def calibrate(self, rows: Tensors) -> None:
        taken, best = self.log_prob(rows)
        self.usual.copy_((best - taken).quantile(0.95).clamp(min=1))

    def novelty(self, rows: Tensors) -> Tensor:
        """For a Gaussian: the action's distance from the mean, over what is usual."""
        taken, best = self.log_prob(rows)
        return ((best - taken) / self.usual).clamp(0, 1e4).sqrt()

    def state(self) -> Any:
        return self.state_dict()

    def load_state(self, state: Any) -> None:
        self.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
