"""What an algorithm declares of itself, and how its name leads to it."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import BaseModel

from torchpolicy.config.flat import assign, flatten
from torchpolicy.config.schema import Section, Target
from torchpolicy.config.targets import locate
from torchpolicy.errors import UserError, suggest

if TYPE_CHECKING:
    from torchpolicy.config.schema import Config

# By name, so that loading a policy imports no algorithm.
BUILT_IN = {
    "a3c": "torchpolicy.algorithms.a3c.algorithm.A3C",
    "a2c": "torchpolicy.algorithms.on_policy.A2C",
    "ppo": "torchpolicy.algorithms.on_policy.PPO",
    "bc": "torchpolicy.algorithms.cloning.algorithm.Cloning",
    "dagger": "torchpolicy.algorithms.cloning.dagger.Dagger",
    "dyna": "torchpolicy.algorithms.dyna.algorithm.Dyna",
    "dyna_offline": "torchpolicy.algorithms.dyna.offline.OfflineDyna",
    "dyna_sac": "torchpolicy.algorithms.dyna.off_policy.DynaSac",
    "sac": "torchpolicy.algorithms.off_policy.algorithm.SAC",
    "dqn": "torchpolicy.algorithms.off_policy.algorithm.DQN",
    "iql": "torchpolicy.algorithms.off_policy.offline.IQL",
}


@dataclass(frozen=True)
class Traits:
    """All that the rest of the package asks about an algorithm."""

    needs_env: bool = True  # if not, it learns from `data.source`, and an env only evaluates
    needs_outcomes: bool = False  # even with no env, it reads what followed each logged step
    unit: str = "steps"  # what its `steps` count: real env steps, or "samples" or "iterations"
    trains_critic: bool = True  # if not, a run that starts from its policy fine-tunes it
    goes_on_with: str = "ppo"  # the loss that is suggested for that
    validates: bool = False  # its released weights are the best checkpoint, and the default one
    costly_steps: bool = False  # real steps are spent on nothing but learning, where possible
    explores: bool = False  # it follows `exploration`, and need not learn from its own samples
    values_actions: bool = False  # so of an actor-critic's or a clone's weights, it takes the actor
    has_workers: bool = False  # its envs and GPUs are used by other processes, through `engine`
    data_parallel: bool = False  # it can run under torchrun
    divides_work: bool = False  # among `workers`, with the result of one


class Workload(NamedTuple):
    """A run's rough size, from which `auto` chooses a mode, threads and a device."""

    updates: float = 0  # over all ranks
    rows: int = 1  # in one update
    rollout_rows: int = 0
    processes: int = 1
    other_weights: int = 0  # beside the policy's


class Settings(Section):
    """An algorithm's own keys. Those under `loss` are kept from the loss function."""

    loss: Section = Section()

    may_change: ClassVar[tuple[str, ...]] = ()  # on a resume, beside the keys of every run
    fixed: ClassVar[tuple[str, ...]] = ()  # keys of every run that may not change for this one
    unused: ClassVar[tuple[str, ...]] = ()  # keys of every run that have no effect on this one
    length: ClassVar[str] = "total_steps"  # the key that says how long a run is

    @property
    def data_source(self) -> str | None:
        source: str | None = getattr(getattr(self, "data", None), "source", None)
        return source

    @property
    def data_expert(self) -> Target | str | None:
        """A function, or the path of a run."""
        expert: Target | str | None = getattr(getattr(self, "data", None), "expert", None)
        return expert

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        """Replaces the nulls in a config's `values` that stand for a share of the run."""
        first = 1 if values.get("init_from") is None else 0.1  # its policy is worth following
        epsilon = [[0, first], [max(total_steps // 5, 1), 0.02]]
        fill_nulls(values, {"model.init_log_std": 0.0, "exploration.epsilon": epsilon})

    def check(self, config: "Config") -> None:
        """Refuses values that do not fit together."""

    def workload(self, config: "Config") -> Workload:
        return Workload()


def fill_nulls(values: dict[str, Any], defaults: dict[str, Any]) -> None:
    """By dotted key. One that `values` lacks is not added."""
    flat = flatten(values)
    assign(values, {key: x for key, x in defaults.items() if flat.get(key, 0) is None})


def algorithm_named(name: object) -> Any:
    if name is None:
        raise UserError("loss.algorithm is missing.\nAdd +loss.algorithm=NAME.")
    if name not in BUILT_IN and "." not in str(name):
        raise UserError(f"loss.algorithm={name} does not exist.\n{suggest(str(name), BUILT_IN)}")
    base = pkgutil.resolve_name("torchpolicy.algorithms.base.Algorithm")
    return locate("loss.algorithm", Target(_target_=BUILT_IN.get(str(name), str(name))), base)


def keys_of(section: Any, prefix: str = "") -> set[str]:
    """The dotted keys that a class of settings declares."""
    keys = set()
    for name, field in section.model_fields.items():
        keys.add(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= keys_of(field.annotation, f"{prefix}{name}.")
    return keys


def loss_keys(algorithm: Any) -> set[str]:
    return set(algorithm.Settings.model_fields["loss"].annotation.model_fields)


def refuse_if_anothers(key: str, name: str) -> None:
    """If it is a key of some built-in algorithm, but not of the one that is named."""
    kinds = {x: algorithm_named(x).Settings for x in BUILT_IN}
    owners = [x for x, kind in kinds.items() if key in keys_of(kind) - {*kind.unused}]
    # DYNA's variants are named only to a user of DYNA, and only the one that has a file.
    owners = [x for x in owners if "_" not in x or (x, name) == ("dyna_sac", "dyna")]
    if owners and key not in keys_of(algorithm_named(name).Settings):
        instead = " or ".join(f"loss={owner}" for owner in owners)
        raise UserError(f"{key} has no effect with loss={name}.\nRemove it, or use {instead}.")
