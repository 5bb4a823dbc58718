"""Finds what a run learns from and is evaluated on, and so its spaces."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torchpolicy.config.schema import Config
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.data import conforming, sources
from torchpolicy.data.dataset import Dataset
from torchpolicy.data.minari_format import added_wrappers, read_minari
from torchpolicy.data.npz_format import read_npz
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv, may_give_masks
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError, first_line
from torchpolicy.seeding import own_global_streams
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.training.evaluation import episode_seed

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    config: Config  # with whatever the env or the dataset has settled
    spaces: Spaces
    source: EnvSource | None = None  # cloning needs no env
    eval_env: BatchedEnv | None = None
    dataset: Dataset | None = None

    @property
    def shares_env(self) -> bool:
        """Whether evaluation borrows the one env that the run trains in."""
        if self.source is None or not isinstance(self.eval_env, SyncEnvs):
            return False
        return self.eval_env.envs[0] is self.source.training_env

    @property
    def backend(self) -> str | None:
        """Of the envs that the run trains in."""
        if self.source is None or self.eval_env is None or self.config.clones:
            return None
        return self.source.stand_in(self.config.env.num_envs) or self.eval_env.backend


def prepare(
    config: Config,
    make_env: Callable[[], Any] | None,
    stack: ExitStack,
    resuming: bool = False,
    trusts: bool = False,
    evaluates: bool = True,
) -> Prepared:
    with_env = partial(_with_env, stack=stack, evaluates=evaluates)
    # DYNA's checkpoints hold the rows that it has read.
    if config.data is None or not config.has_dataset or (resuming and not config.clones):
        return with_env(config, make_env)
    values = config.to_dict()
    values["data"]["source"] = source = sources.absolute(str(config.data.source))
    actions, config = config.data.actions, parse(values)
    # A Minari dataset may add to the env's settings; a .npz file may need the env to be understood.
    dataset = None if sources.is_npz(source) else read_minari(source)
    prepared = None
    if dataset and dataset.env and not make_env and config.env.id in (None, dataset.env["id"]):
        prepared = _with_datasets_env(
            config, dataset, Origin(source, dataset.folder, trusts), with_env
        )
    elif make_env or config.env.id:
        prepared = with_env(config, make_env)
    if prepared is None and not config.clones:
        raise UserError("loss=dyna needs an env for its real steps.\nAdd env.id=ID.")
    known = prepared.spaces.observation if prepared else None
    dataset = dataset or read_npz(Path(source), known, finals=not config.clones)
    if actions != "auto" and (prepared or dataset.spaces):
        raise UserError("data.actions has no effect, since the action space is known. Remove it.")
    if prepared is not None and prepared.eval_env is not None:
        conforming.check_shapes(dataset, prepared.spaces, prepared.eval_env.name)
    else:
        spaces = dataset.spaces or conforming.infer_spaces(dataset, actions)
        conforming.check_shapes(dataset, spaces, "its own space")
        masks = may_give_masks(spaces.observation, spaces.action, config.env.action_masks)
        prepared = Prepared(config, spaces._replace(masked=masks and dataset.masks is not None))
        log.info("With no env, there is no evaluation. The spaces are %s and %s.", *spaces[:2])
        if dataset.spaces is None:
            log.info("They are inferred from the data. If wrong, give env.id or data.actions.")
    if dataset.masks is not None and not prepared.spaces.masked:
        log.warning("The dataset's action masks are not used, since the policy will get none.")
    conforming.conform(dataset, prepared.spaces)
    return prepared._replace(dataset=dataset)


def _with_env(
    config: Config, make_env: Callable[[], Any] | None, stack: ExitStack, evaluates: bool
) -> Prepared:
    source = EnvSource(config.env, make_env, config.dynamics is not None, config.compile)
    trains_here = config.loss.algorithm not in ("a3c", "bc") and config.env.backend != "async"
    source.stand_in(config.env.num_envs)  # decided once, before any worker is given the source
    trials = config.fine_tune.trial_episodes if config.fine_tune else 0
    evaluates = evaluates and bool(config.eval.episodes or trials)
    # It may be a robot, or a simulator that allows one instance.
    is_lone = trains_here and config.env.num_envs == 1 and source.stand_in(1) is None
    if is_lone and config.eval.video:
        source.factory = source.rendering()

    def open_for_evaluation() -> BatchedEnv:
        count = min(config.eval.episodes or 1, config.env.num_envs)
        with own_global_streams(config.seed, CPU):
            return source.open(count, partial(episode_seed, config.seed))

    env = open_for_evaluation()
    if is_lone and isinstance(env, SyncEnvs):
        stack.callback(env.close)
        first, is_costly = env.envs[0], config.dynamics is not None and not source.is_stock
        if evaluates and (config.eval.every != 0 or trials) and not is_costly:
            try:
                stack.callback((env := open_for_evaluation()).close)
            except Exception as error:
                log.info(
                    "Evaluation borrows training's env, for want of a second: %s", first_line(error)
                )
        source.training_env = first
    elif evaluates or source.repeats_itself():
        stack.callback(env.close)
        if trains_here and not evaluates and isinstance(env, VectorEnvs):
            source.training_env = env.env
    else:  # only its spaces were needed
        env.close()
    if config.clones and config.env.backend in {"tensor", "envpool"} - {env.backend}:
        raise UserError(
            f"env.backend={config.env.backend} has no effect with loss=bc, which only evaluates. "
            "Remove it."
        )
    return Prepared(config, env.spaces, source, env)


def _with_datasets_env(
    config: Config, dataset: Dataset, origin: Origin, with_env: Callable[..., Prepared]
) -> Prepared | None:
    assert dataset.env is not None
    try:
        named = parse(config.to_dict() | {"env": config.env.filled_from(dataset.env)})
        origin.check_env(named.env, given=config.env)
        if dataset.all_wrappers and not config.env.wrappers:
            with closing(EnvSource(named.env).factory()) as registered:
                added = dataset.env | {"wrappers": added_wrappers(dataset, registered.spec)}
            named = parse(config.to_dict() | {"env": config.env.filled_from(added)})
            origin.check_env(named.env, given=config.env)
        prepared = with_env(named, None)
        conforming.check_shapes(dataset, prepared.spaces, dataset.env["id"])
    except Exception as error:  # whatever keeps a simulator from running, cloning can do without
        if config.env.id or config.env.kwargs or config.env.wrappers or not config.clones:
            raise  # unless the user has asked for it
        reason = str(error) if isinstance(error, UserError) else first_line(error)
        log.warning("The dataset's env, %s, cannot be used: %s", dataset.env["id"], reason)
        return None
    return prepared
