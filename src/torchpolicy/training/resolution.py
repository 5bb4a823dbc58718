"""The one place where a run's config is completed, from its start, its env and its dataset."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torchpolicy.config.composition import Job, compose, hydra_context, key_of, make_job, quote
from torchpolicy.config.hydra_errors import explained
from torchpolicy.config.schema import Config
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.data import conforming, sources
from torchpolicy.data.dataset import Dataset
from torchpolicy.data.minari_format import added_wrappers, read_minari
from torchpolicy.data.settings import Columns, Reading
from torchpolicy.envs.base import BatchedEnv, may_give_masks
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError, first_line
from torchpolicy.experience.collecting import needed_columns
from torchpolicy.experience.controller import Expert
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Leaves, Spaces
from torchpolicy.training import transfer
from torchpolicy.training.experts import open_expert
from torchpolicy.training.given import Given
from torchpolicy.training.held_out import HeldOut, open_held_out
from torchpolicy.training.opening import open_envs
from torchpolicy.training.starting import adapt_to_start

log = logging.getLogger(__name__)
_FILTER = "gymnasium.wrappers.FilterObservation"


class Resolved(NamedTuple):
    config: Config
    spaces: Spaces
    source: EnvSource | None = None  # an algorithm may need no env
    eval_env: BatchedEnv | None = None
    dataset: Dataset | None = None
    held_out: HeldOut | None = None
    expert: Expert | None = None


def resolve(
    job: Job,
    start: dict[str, Any] | None,
    given: Given,
    stack: ExitStack,
    resuming: bool = False,
    evaluates: bool = True,
) -> Resolved:
    """`start` is the checkpoint that `init_from` names. The config that this gives is final."""
    config = job.config if resuming else adapt_to_start(job, start, given.env is not None)
    expert = None
    if config.settings.data_expert is not None:
        config, expert = open_expert(config, job.trusts, given.env is not None)
    with_env = partial(_with_env, stack=stack, evaluates=evaluates)
    # An algorithm that also takes real steps has saved the rows that it read.
    if not config.settings.data_source or (resuming and config.traits.needs_env):
        found = with_env(config, given.env)
    else:
        found = _with_dataset(config, given, job.trusts, with_env)
    if not resuming:
        job, found = _with_better_loss(job, start, given, found)
    config, values, env = found.config, found.config.to_dict(), found.eval_env
    if isinstance(env, VectorEnvs) and env.num_envs != config.env.num_envs:
        if any(override.startswith("env.num_envs=") for override in job.overrides):
            raise UserError(
                f"env.num_envs has no effect: the vector env has {env.num_envs}. Remove it."
            )
        values["env"]["num_envs"] = env.num_envs
    if found.source is not None and config.env.backend == "async":  # a resume needs the same
        values["env"]["processes"] = found.source.config.processes
    values |= config.algorithm.complete(found.config, found.spaces, found.dataset)
    if env is not None:
        config.algorithm.suit(values, job.nulls, env)
    if evaluates and config.eval.env.is_held_out:
        found = found._replace(
            held_out=open_held_out(found.config, given, found.source, found.spaces, stack)
        )
    if isinstance(expert, TorchPolicy):
        name = config.settings.data_expert
        transfer.check_spaces(expert.spaces, found.spaces, name, expert.state(), only_acts=True)
    return found._replace(config=parse(values), expert=expert)


def _with_better_loss(
    job: Job, start: dict[str, Any] | None, given: Given, found: Resolved
) -> tuple[Job, Resolved]:
    algorithm, values = found.config.algorithm, found.config.to_dict()
    name = algorithm.rather(found.config, found.spaces, start and parse(start["config"]))
    if name is None or job.choices["loss"] != found.config.loss.algorithm:
        return job, found
    overrides = [each for each in job.overrides if key_of(each) != "loss"] + [f"loss={name}"]
    folders = ",".join(quote(f"file://{each}") for each in job.folders)
    try:
        with hydra_context(), explained(overrides):
            composed = compose([*overrides, f"hydra.searchpath=[{folders}]"])
            other = make_job(*composed, job.path, given.env is not None, given.eval_env is not None)
        chosen = adapt_to_start(other, start, given.env is not None).to_dict()
        chosen["env"], chosen["data"]["source"] = values["env"], values["data"]["source"]
        # An experiment's values, which give way to a loss that is typed.
        for key in (chosen["loss"].keys() & values["loss"].keys()) - {"_target_", "algorithm"}:
            if f"loss.{key}" not in job.nulls:
                chosen["loss"][key] = values["loss"][key]
        config = parse(chosen)
        config.algorithm.complete(config, found.spaces, found.dataset)
    except UserError as error:
        log.info("loss=%s may do better here, but: %s", name, first_line(error))
        return job, found
    return other, found._replace(config=config)


def _with_env(
    config: Config, make_env: Callable[[], Any] | None, stack: ExitStack, evaluates: bool
) -> Resolved:
    source, env = open_envs(config, make_env, stack, evaluates)
    return Resolved(config, env.spaces, source, env)


def _with_dataset(
    config: Config,
    given: Given,
    trusts: bool,
    with_env: Callable[..., Resolved],
) -> Resolved:
    values, needs_env, make_env = config.to_dict(), config.traits.needs_env, given.env
    values["data"]["source"] = source = sources.absolute(config.settings.data_source)
    actions, config = values["data"].get("actions", "auto"), parse(values)
    outcomes = needs_env or config.traits.needs_outcomes or config.model.prev_reward
    outcomes = outcomes or bool({"next_obs", "rewards"} & needed_columns(config))
    reading = Reading(None, outcomes, getattr(config.settings.data, "columns", Columns()))
    # A Minari dataset may add to the env's settings; a file may need the env to be understood.
    dataset, found = None, None
    if sources.is_minari(source):
        sources.refuse_columns(reading, "a Minari dataset")
        dataset = read_minari(source)
    if dataset and dataset.env and not make_env and config.env.id in (None, dataset.env["id"]):
        found = _with_datasets_env(
            config, dataset, Origin(source, dataset.folder, trusts), with_env
        )
    elif make_env or config.env.id:
        found = with_env(config, make_env)
    if found is None and not needs_env and (config.eval.env.id or given.eval_env):
        # The held-out env is the only one, and so gives the spaces.
        only = config.eval.env.over(config.env).model_dump(mode="json", by_alias=True)
        found = with_env(parse(values | {"env": only}), given.eval_env)._replace(config=config)
    if found is None and needs_env:
        raise UserError(
            f"loss={config.loss.algorithm} needs an env for its real steps.\nAdd env.id=ID. To "
            "learn from the data alone, use loss=bc, loss=iql, or loss=dyna with total_steps=0."
        )
    known = found.spaces.observation if found else None
    dataset = dataset or sources.read(Path(source), reading._replace(observation_space=known))
    if actions != "auto" and (found or dataset.spaces):
        raise UserError("data.actions has no effect, since the action space is known. Remove it.")
    if found is not None and found.eval_env is not None:
        conforming.check_shapes(dataset, found.spaces, found.eval_env.name)
    else:
        spaces = dataset.spaces or conforming.infer_spaces(dataset, actions)
        is_discrete = not any(leaf.is_box for leaf in Leaves("", spaces.action).values())
        if config.model.components > 1 and is_discrete and actions == "auto":
            spaces = dataset.spaces or conforming.infer_spaces(dataset, "continuous")
        conforming.check_shapes(dataset, spaces, "its own space")
        masks = may_give_masks(spaces.observation, spaces.action, config.env.action_masks)
        found = Resolved(config, spaces._replace(masked=masks and dataset.masks is not None))
        log.info("With no env, there is no evaluation. The spaces are %s and %s.", *spaces[:2])
        if dataset.spaces is None:
            log.info("They are inferred from the data. If wrong, give env.id or data.actions.")
    if dataset.masks is not None and not found.spaces.masked:
        log.warning("The dataset's action masks are not used, since the policy will get none.")
    conforming.conform(dataset, found.spaces)
    return found._replace(dataset=dataset)


def _with_datasets_env(
    config: Config, dataset: Dataset, origin: Origin, with_env: Callable[..., Resolved]
) -> Resolved | None:
    assert dataset.env is not None
    try:
        named = parse(config.to_dict() | {"env": config.env.filled_from(dataset.env)})
        origin.check_env(named.env, given=config.env)
        if dataset.all_wrappers and not config.env.wrappers:
            with closing(EnvSource(named.env).factory()) as registered:
                added = dataset.env | {"wrappers": added_wrappers(dataset, registered.spec)}
            named = parse(config.to_dict() | {"env": config.env.filled_from(added)})
            origin.check_env(named.env, given=config.env)
        if dataset.kept_entries and not config.env.wrappers:
            keep = {"_target_": _FILTER, "filter_keys": dataset.kept_entries}
            env = named.to_dict()["env"]
            named = parse(config.to_dict() | {"env": env | {"wrappers": [*env["wrappers"], keep]}})
        found = with_env(named, None)
        conforming.check_shapes(dataset, found.spaces, dataset.env["id"])
    except Exception as error:  # whatever keeps a simulator from running, cloning can do without
        if config.env.id or config.env.kwargs or config.env.wrappers or config.traits.needs_env:
            raise  # unless the user has asked for it
        reason = str(error) if isinstance(error, UserError) else first_line(error)
        log.warning("The dataset's env, %s, cannot be used: %s", dataset.env["id"], reason)
        return None
    return found
