"""`torchpolicy.evaluate` and `torchpolicy.record`: an agent's episodes in an env."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium

from torchpolicy.api import load
from torchpolicy.config.env_overrides import overridden
from torchpolicy.config.python_overrides import Overrides, as_text
from torchpolicy.config.schema import EnvConfig
from torchpolicy.data.minari_format import write_minari
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.errors import UserError
from torchpolicy.experience.evaluation import Evaluation, Evaluator, episode_seed
from torchpolicy.experience.recording import record_episodes
from torchpolicy.fastpath import Modes
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.seeding import own_global_streams
from torchpolicy.training.transfer import check_spaces

Agent = str | PathLike[str] | TorchPolicy | Callable[..., Any]
Env = str | Callable[[], Any] | gymnasium.Env | None
_INSTANCES = gymnasium.Env, gymnasium.vector.VectorEnv, TensorEnv


def evaluate(
    agent: Agent,
    env: Env = None,
    episodes: int | None = None,
    *,
    overrides: Overrides = (),
    seed: int | None = None,
    max_steps: int | None = None,
    checkpoint: str | None = None,
    trust: bool = False,
) -> Evaluation:
    """Plays whole episodes with the most likely actions.

    `agent` is a run directory, a policy, or a function of one observation. `env` is an id, an env,
    or a function that makes one; by default, the one that the run was evaluated on.
    """
    check_counts(seed, episodes=episodes, max_steps=max_steps)
    return Player.of(agent, env, overrides, seed, checkpoint, trust).evaluate(episodes, max_steps)


def record(
    agent: Agent,
    env: Env = None,
    *,
    dataset: str,
    episodes: int = 25,
    overrides: Overrides = (),
    explore: bool = False,
    seed: int | None = None,
    checkpoint: str | None = None,
    trust: bool = False,
) -> Path:
    """Writes an agent's episodes as the Minari dataset of that id, and returns its folder.

    It takes agents and envs as `evaluate` does, but a run's default env is training's.
    """
    check_counts(seed, episodes=episodes)
    player = Player.of(agent, env, overrides, seed, checkpoint, trust, held_out=False)
    return player.record(dataset, episodes, explore)[0]


def check_counts(seed: int | None, **counts: int | None) -> None:
    for name, count in {**counts, "seed": seed}.items():
        least = 0 if name == "seed" else 1
        if count is not None and not (hasattr(count, "__index__") and count >= least):
            raise UserError(f"{name} must be a whole number of at least {least}, not {count!r}.")


@dataclass
class Player:
    """An agent, and the env that it is to play in."""

    agent: TorchPolicy | Callable[..., Any]
    name: Path | str
    source: EnvSource
    seed: int
    is_borrowed: bool  # the env is the caller's own instance

    @classmethod
    def of(
        cls,
        agent: Any,
        env: Any,
        overrides: Overrides,
        seed: int | None,
        checkpoint: str | None,
        trust: bool,
        held_out: bool = True,
    ) -> "Player":
        name: Path | str = "memory"
        if isinstance(agent, str | PathLike):
            agent = load(name := Path(agent), checkpoint, trust=trust)
        elif checkpoint is not None:
            raise UserError("checkpoint= has no effect unless the agent is a run. Remove it.")
        config = agent.config if isinstance(agent, TorchPolicy) else None
        if config is None and not callable(agent):
            raise UserError(
                f"the agent is a {type(agent).__name__}.\n"
                "Give a run directory, a policy, or a function from an observation to an action."
            )
        settings = config.env if config else EnvConfig(id=None, num_envs=1)
        if config and held_out:
            settings = config.eval.env.over(settings)
        if env is not None:  # as it is registered or made, inside the run's wrappers
            settings = settings.model_copy(
                update={"id": env if isinstance(env, str) else None, "kwargs": {}}
            )
        make = None if isinstance(env, str) else env
        settings, given = overridden(settings, as_text(overrides), config.env if config else None)
        if make is not None and (settings.id or settings.kwargs):
            raise UserError("env.id and env.kwargs have no effect on an env from Python.")
        if make is None and settings.id is None:
            raise UserError(
                "no env is named.\nGive one with env= in Python, or with --env ID or --env "
                "MODULE:ID on the command line."
            )
        if config and agent.origin and not trust:
            named = {"id": env} if isinstance(env, str) else {}
            agent.origin.check_env(settings, given.model_copy(update=named))
        is_borrowed = isinstance(env, _INSTANCES)
        if is_borrowed or not held_out:
            settings = settings.model_copy(update={"backend": "auto"})  # in this process
        modes = agent.modes if config else Modes()
        source = EnvSource(settings, (lambda: env) if is_borrowed else make, modes=modes)
        seed = (config.seed if config else 0) if seed is None else seed
        return cls(agent, name, source, int(seed), is_borrowed)

    @contextmanager
    def _envs(self, count: int, seed_of: Callable[[int], int]) -> Iterator[BatchedEnv]:
        """Leaves the global generators alone, since a callback may be playing during a run."""
        with own_global_streams(self.seed, CPU):
            batch = self.source.open(1 if self.is_borrowed else count, seed_of)
            batch.borrowed = self.is_borrowed
            try:
                if isinstance(policy := self.agent, TorchPolicy):
                    check_spaces(policy.spaces, batch.spaces, self.name, policy.state(), True)
                yield batch
            finally:
                batch.close()

    def evaluate(self, episodes: int | None, max_steps: int | None = None) -> Evaluation:
        config = self.agent.config if isinstance(self.agent, TorchPolicy) else None
        count = int(episodes or (config and config.eval.episodes) or 10)
        at_once = min(count, config.env.num_envs) if config else 1
        with self._envs(at_once, partial(episode_seed, self.seed)) as envs:
            result = Evaluator(self.agent, envs, self.seed).run(
                count, StopRequest(), max_steps=max_steps, all_episodes=episodes is not None
            )
        assert result is not None
        return result

    def record(self, dataset: str, episodes: int, explore: bool) -> tuple[Path, list[float]]:
        """The dataset's folder, and the episodes' returns."""
        agent, returns = self.agent, []
        if explore and not isinstance(agent, TorchPolicy):
            raise UserError("explore has no effect on a function. Remove it.")

        def counted(batch: BatchedEnv) -> Iterator[dict[str, Any]]:
            for episode in record_episodes(agent, batch, episodes, self.seed, explore):
                returns.append(episode["rewards"].sum())
                yield episode

        with self._envs(1, lambda row: self.seed) as batch:
            if batch.num_envs > 1:
                raise UserError(f"{batch.name} is a vector env, but `record` needs a single one.")
            named = self.source.config.model_dump(
                by_alias=True, include={"id", "kwargs", "wrappers"}
            )
            by = agent.config.loss.algorithm if isinstance(agent, TorchPolicy) else "function"
            spec = batch.envs[0].spec if isinstance(batch, SyncEnvs) else None
            about = batch.spaces, spec, named, f"torchpolicy {by}"
            return write_minari(dataset, counted(batch), *about), returns
