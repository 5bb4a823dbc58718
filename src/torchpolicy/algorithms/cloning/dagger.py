"""DAgger (Ross et al. 2011): the learner acts, and clones what an expert would have done there."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.cloning.demonstrations import first_forbidden, fit_normalizers
from torchpolicy.algorithms.minibatches import check_sequences_fit
from torchpolicy.config.schema import Config, Section, Target
from torchpolicy.config.settings import Settings, Traits, Workload, fill_nulls
from torchpolicy.data.dataset import check_size
from torchpolicy.envs.base import Episode
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Actor
from torchpolicy.experience.advantages import Discount
from torchpolicy.experience.controller import Controller, actor_for
from torchpolicy.runs.stateful import Attributes, RandomStream, Stateful
from torchpolicy.schedules import value_at
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Arrays, as_tensors, nearest_zero

UPDATES_AT_ONCE, SEQUENCE_LENGTH = 50, 32


def _run_or_function(value: Any) -> Any:
    is_name = isinstance(value, str) and re.fullmatch(r"\w+[.:][^/]+", value)
    is_path = not is_name or value.endswith(".safetensors") or Path(value).exists()
    return value if is_path else {"_target_": value}


class Data(Section):
    expert: Annotated[Target | str | None, BeforeValidator(_run_or_function)]
    expert_share: Discount


class DaggerSettings(Settings):
    data: Data
    rollout_length: PositiveInt
    restart_every: NonNegativeInt
    updates_per_step: float = Field(gt=0, le=1000)
    minibatch_size: PositiveInt

    may_change: ClassVar[tuple[str, ...]] = "data", "updates_per_step", "minibatch_size"
    unused: ClassVar[tuple[str, ...]] = "env.reward_clip", "model.normalize_values"

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        super().fill(values, total_steps)
        first = 1 if values.get("init_from") is None else 0
        fill_nulls(values, {"data.expert_share": [[0, first], [max(total_steps // 4, 1), 0]]})

    def check(self, config: Config) -> None:
        check_sequences_fit(config, self.minibatch_size)
        if self.data.expert is None:
            raise UserError(
                "loss=dagger needs an expert to ask.\nAdd data.expert=RUN, or data.expert="
                "MODULE.FUNCTION, which takes one observation and returns one action."
            )

    def workload(self, config: Config) -> Workload:
        # Compiling saves half as much on an update with no critic.
        return Workload(config.total_steps * self.updates_per_step / 2, self.minibatch_size)


class Labelled(Stateful):
    """The steps so far, each with the expert's action, and the envs that they were taken in."""

    def __init__(self, algorithm: Algorithm) -> None:
        setup, config = algorithm.setup, algorithm.config
        assert setup.source is not None and setup.expert is not None
        seed_of = partial(algorithm.seed, Stream.ENVS)
        self.env = env = setup.source.open_for_training(config.env.num_envs, seed_of)
        self._learner = Actor(setup.policy, env, setup.modes.acting)
        self.expert, self._network = actor_for(setup.expert, env), setup.policy.network
        self._rng = np.random.default_rng(algorithm.seed(Stream.ACTIONS))
        self.length = self.labels = 0

        inputs = self._learner.wiring.inputs | {"episode_start": env.frame["episode_start"]}
        first = inputs | nearest_zero(env.actions, env.num_envs)
        length = -(-max(config.total_steps, setup.steps) // env.num_envs)
        check_size("the labelled steps", length * sum(x.nbytes for x in first.values()))
        self._columns = {k: np.zeros((length, *x.shape), x.dtype) for k, x in first.items()}
        for name, row in first.items():  # legal values, for the trial runs
            self._columns[name][0] = row
        self._learner.record_into({name: self._columns[name] for name in inputs})
        self.batch = {k: x.flatten(0, 1) for k, x in as_tensors(self._columns).items()}

    def step(self, expert_share: float) -> list[Episode]:
        """Returns the episodes that ended."""
        labels = self.expert.advise()
        by_expert = self._rng.random(self.env.num_envs) < expert_share
        self.labels += self.env.num_envs
        if first_forbidden(self._network, as_tensors(self.env.frame | labels)) is not None:
            raise UserError(
                "the expert chose an action that the env's mask forbids.\nGive the function an "
                "argument named action_mask, or set env.action_masks=false."
            )

        def choose() -> Arrays:
            taken = {name: self._learner.outputs[name].copy() for name in labels}
            for name, label in labels.items():
                self._columns[name][self.length], taken[name][by_expert] = label, label[by_expert]
            self.expert.follow(taken)
            return taken

        episodes = self._learner.step(self.length, choose)
        self.length += 1
        return episodes

    def restart(self) -> None:
        self.env.reset(self._rng.integers(2**31, size=self.env.num_envs).tolist())

    def _memories(self) -> list[Arrays]:
        return [x.wiring.state for x in (self._learner, self.expert) if isinstance(x, Actor)]

    def abandon(self) -> None:
        self.env.abandon()

    def state(self) -> dict[str, Any]:
        return {
            "env": self.env.state(),
            "rng": self._rng.bit_generator.state,
            "columns": {name: column[: self.length] for name, column in self._columns.items()},
            "memories": self._memories(),
            "labels": self.labels,
            "clipped": self.expert.clipped,
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        self._rng.bit_generator.state, self.labels = state["rng"], state["labels"]
        self.expert.clipped = state["clipped"]
        for name, saved in state["columns"].items():
            self.length = len(saved)
            self._columns[name][: self.length] = saved
        if not self.env.load_state(state["env"]):
            return self.env.start_anew(self._rng)
        for own, memory in zip(self._memories(), state["memories"], strict=False):
            for name in own.keys() & memory.keys():
                own[name][...] = memory[name]
        if isinstance(self.expert, Controller) and not self.env.frame["episode_start"][0]:
            starts = np.flatnonzero(self._columns["episode_start"][: self.length, 0])
            episode = {name: x[starts[-1] : self.length] for name, x in self._columns.items()}
            self.labels += self.expert.catch_up(episode)
        return self.env.difference

    def close(self) -> None:
        self.env.close()


class Dagger(Algorithm):
    """A round is `rollout_length` steps of each env, and then updates on all the steps so far."""

    Settings = DaggerSettings
    traits = Traits(trains_critic=False)
    settings: DaggerSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._labelled, size = Labelled(self), self.settings.minibatch_size
        self._rng = np.random.default_rng(self.seed(Stream.MINIBATCHES))
        self._shape: tuple[int, ...] = (size,)
        if self.policy.is_recurrent():
            steps = min(self.config.model.sequence_length or SEQUENCE_LENGTH, size)
            self._shape = size // steps, steps
        self._learner = self.learner_on(self._labelled.batch, [np.zeros(self._shape, int)])
        self._owed, self._round_start = 0.0, 0

    def parts(self) -> dict[str, Stateful]:
        return {
            "labelled": self._labelled,
            "minibatches": RandomStream(self._rng),
            "position": Attributes(self, "_owed", "_round_start"),
        }

    @property
    def busy(self) -> bool:
        return self._owed >= 1

    def advance(self) -> None:
        settings, labelled = self.settings, self._labelled
        if self.busy:
            for _ in range(min(int(self._owed), UPDATES_AT_ONCE)):
                self._learner.step(self._timestep(), self._draw())
                self._owed -= 1
            return
        episodes = labelled.step(value_at(settings.data.expert_share, self.steps))
        self.tally.add_episodes(episodes, self.config.env.log_info)
        self.steps += labelled.env.num_envs
        # Long episodes would leave it a handful of starts, which is where a clone fails.
        period = settings.restart_every if 2 * self.steps <= self.config.total_steps else 0
        if period and labelled.length % period == 0:
            labelled.restart()
        if labelled.length % settings.rollout_length == 0 or self.steps >= self.config.total_steps:
            new = np.arange(self._round_start, self.steps)
            fit_normalizers(self.policy.network, labelled.batch, new)
            self._owed += len(new) * settings.updates_per_step
            self._round_start = self.steps

    def _timestep(self) -> int:
        """For schedules, a round's updates are spread over its steps."""
        return max(round(self.steps - self._owed / self.settings.updates_per_step), 0)

    def _draw(self) -> np.ndarray:
        if len(self._shape) == 1:
            return self._rng.integers(self.steps, size=self._shape)
        # A sequence starts from the state that the learner had there.
        count, steps = self._shape
        envs = self._labelled.env.num_envs
        length = self._labelled.length
        firsts = self._rng.integers(max(length - steps + 1, 1), size=(count, 1))
        times = np.minimum(firsts + np.arange(steps), length - 1)
        return times * envs + self._rng.integers(envs, size=(count, 1))

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"dagger/labels": self._labelled.labels}

    def results(self) -> dict[str, Any]:
        return {"labels": self._labelled.labels, "clipped_labels": self._labelled.expert.clipped}

    def summary(self, result: dict[str, Any]) -> list[str]:
        lines = [f"The expert was asked for {result['labels']:,} labels."]
        if clipped := result["clipped_labels"]:
            lines.append(
                f"{clipped:,} were clipped to the action's bounds. If most were, check its units."
            )
        return lines
