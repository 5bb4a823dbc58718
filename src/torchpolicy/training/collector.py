"""One process's envs, rollout and gradients: all of A2C's and PPO's, or one A3C worker's."""

from typing import Any

from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import ALONE, Ranks
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.training import plan
from torchpolicy.training.minibatches import Minibatches
from torchpolicy.training.rollout import Rollout
from torchpolicy.training.stepped_rollout import SteppedRollout
from torchpolicy.training.tensor_rollout import TensorRollout


class Collector:
    def __init__(
        self, policy: TorchPolicy, source: EnvSource, *stream: int, ranks: Ranks = ALONE
    ) -> None:
        """`stream` sets its random numbers apart from those of the run's other collectors."""
        config, mode = policy.config, plan.rollout_mode(policy, ranks.size)

        def seed(purpose: Stream, *path: int) -> int:
            return derive_seed(config.seed, purpose, *stream, *path)

        self.env = source.open_for_training(config.env.num_envs, lambda row: seed(Stream.ENVS, row))
        try:
            kind: Any = TensorRollout if isinstance(self.env, TensorEnvs) else SteppedRollout
            self.rollout: Rollout = kind(policy, self.env, seed(Stream.ACTIONS), mode, ranks)
            self.minibatches = Minibatches(
                policy,
                self.rollout,
                plan.update_mode(policy, ranks.size),
                seed(Stream.MINIBATCHES),
                ranks,
            )
        except BaseException:
            self.env.close()
            raise

    @property
    def mode(self) -> Mode:
        return self.minibatches.mode
