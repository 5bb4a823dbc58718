"""Fast reinforcement learning on any Gymnasium environment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchpolicy.agents import evaluate, record
    from torchpolicy.algorithms.base import Algorithm
    from torchpolicy.api import load, load_dynamics, train
    from torchpolicy.config.settings import Traits
    from torchpolicy.envs.tensor_env import TensorEnv
    from torchpolicy.errors import UserError
    from torchpolicy.experience.rollout import RolloutSettings
    from torchpolicy.policy.hooks import Hooks
    from torchpolicy.policy.policy import TorchPolicy
    from torchpolicy.runs.history import history
    from torchpolicy.training.callbacks import Callback

__all__ = [
    "Algorithm",
    "Callback",
    "Hooks",
    "RolloutSettings",
    "TensorEnv",
    "TorchPolicy",
    "Traits",
    "UserError",
    "evaluate",
    "history",
    "load",
    "load_dynamics",
    "record",
    "train",
]

_HOMES = {
    "Algorithm": "algorithms.base",
    "RolloutSettings": "experience.rollout",
    "Traits": "config.settings",
    "Hooks": "policy.hooks",
    "TensorEnv": "envs.tensor_env",
    "TorchPolicy": "policy.policy",
    "UserError": "errors",
    "Callback": "training.callbacks",
    "evaluate": "agents",
    "history": "runs.history",
    "record": "agents",
    "load": "api",
    "load_dynamics": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that env subprocesses and `--help` never pay for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
