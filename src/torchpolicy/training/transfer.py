"""Checks that a saved policy, a config and an env belong together."""

from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from torchpolicy.config.composition import Job, key_of
from torchpolicy.config.schema import Config, is_cloning
from torchpolicy.config.targets import is_built_in
from torchpolicy.config.trust import ACTING, Origin
from torchpolicy.config.validation import parse
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints
from torchpolicy.spaces.leaves import Leaf, Leaves, Spaces
from torchpolicy.training.fine_tuning import FINE_TUNING_KL, widen

# These give no other meaning to the weights.
_MAY_DIFFER = {"sequence_length", "init_log_std", "learn_std"}


def read_start(config: Config) -> dict[str, Any] | None:
    return None if config.init_from is None else checkpoints.load(Path(config.init_from))


def adapt_to_start(job: Job, start: dict[str, Any] | None, env_from_python: bool) -> Config:
    """RL from a clone fine-tunes it, by default with the clone's env and model."""
    values, typed = job.config.to_dict(), {key_of(override) for override in job.overrides}
    if start and "model.normalize_images" not in typed:  # the weights were trained for it
        values["model"]["normalize_images"] = parse(start["config"]).model.normalize_images
    clone = parse(start["config"]) if start and is_cloning(start["config"]) else None
    if start is None or clone is None or job.config.clones:
        for key in sorted(key for key in typed if key.startswith("fine_tune.")):
            raise UserError(f"{key} has no effect unless init_from is a loss=bc run. Remove it.")
        return parse(values | {"fine_tune": None})
    origin = Origin.of_run(Path(str(job.config.init_from)), job.trusts)
    typed_groups = {key.partition(".")[0] for key in typed}
    names_env = bool(typed & {"env", "env.id", "experiment"}) and job.config.env.id != clone.env.id
    if not (env_from_python or names_env):
        if clone.env.id is None:
            raise UserError("the cloned policy names no env.\nAdd env.id=ID.")
        origin.check_env(clone.env, given=job.config.env)
        values["env"] = job.config.env.filled_from(clone.env.model_dump(by_alias=True))
        if "env.action_masks" not in typed:
            values["env"]["action_masks"] = clone.env.action_masks
    if not typed_groups & {"model", "experiment"}:
        origin.check(clone, *ACTING)
        TorchPolicy.from_state(start)  # refuses a config that its weights do not fit
        values["model"] = clone.to_dict()["model"]
        values["model"].pop("sequence_length", None)  # it need not divide a rollout
    settings, loss = values["fine_tune"] or {}, job.config.loss
    if settings and loss.algorithm == "dyna":
        if "fine_tune.trial_episodes" in typed:
            raise UserError("fine_tune.trial_episodes has no effect: DYNA's trials are imagined.")
        settings["trial_episodes"] = 0
    if settings and settings["critic_steps"] is None:
        settings["critic_steps"] = min(job.config.total_steps // 10, 10_000)
    if settings and loss.algorithm == "ppo" and is_built_in(loss) and "loss.target_kl" not in typed:
        values["loss"]["target_kl"] = loss.target_kl or FINE_TUNING_KL
    return parse(values)


def initialize_from(policy: TorchPolicy, saved: dict[str, Any], path: Path) -> None:
    """Takes the weights and normalisers of another run."""
    # The weights do not depend on masks, so a new run may begin or cease to use them.
    spaces = spaces_of(saved)._replace(masked=policy.spaces.masked)
    check_spaces(spaces, policy.spaces, path, saved["config"])
    theirs, ours = (
        config.model.model_dump(by_alias=True) for config in (parse(saved["config"]), policy.config)
    )
    # A user's own keys may be anything, such as a dropout rate; the weights' shapes check those.
    ignored = {*_MAY_DIFFER, *policy.config.model.options}
    if "cnn" not in (theirs["encoder"], ours["encoder"]) or policy.network.has_images:
        ignored.add("encoder")  # where it matters, it changes the weights' names
    differences = [
        f"model.{key} is {ours[key]} here and {theirs[key]} there"
        for key in ours
        if key in theirs and key not in ignored and ours[key] != theirs[key]
    ]
    if not differences:
        try:
            policy.set_weights(saved["weights"])
            if policy.config.fine_tune is not None:
                widen(policy, policy.config.fine_tune.min_std)
            return
        except UserError as error:
            differences = [str(error).rstrip(".")]
    raise UserError(
        f"the model differs from the one in {path}: {'; '.join(differences)}.\n"
        "Give the model settings of that run; its .hydra/config.yaml lists them."
    )


def check_spaces(
    saved: Spaces, current: Spaces, path: Path, config: dict[str, Any] | None = None
) -> None:
    """With the saved `config`, allows for a clone that had to guess its observations' bounds."""
    fix = "Check env.id, env.kwargs and env.wrappers."
    if config and is_cloning(config) and config["env"]["id"] is None:
        fix = "It was cloned with no env, so its spaces may be guesses: clone it with env.id=ID."
        theirs, ours = Leaves("obs", saved.observation), Leaves("obs", current.observation)
        if list(theirs) == list(ours) and all(_same_input(theirs[k], ours[k]) for k in ours):
            saved = saved._replace(observation=current.observation)
    for kind in ("observation", "action"):
        theirs, ours = getattr(saved, kind), getattr(current, kind)
        # Dict spaces compare equal in any order, but the order decides the network's inputs.
        if theirs != ours or list(Leaves(kind, theirs)) != list(Leaves(kind, ours)):
            raise UserError(
                f"the env's {kind} space is {ours}, but the policy in {path} has {theirs}.\n{fix}"
            )
    if saved.masked != current.masked:
        raise UserError(
            f"the policy in {path} was trained {'with' if saved.masked else 'without'} action "
            f"masks, but the env gives {'some' if current.masked else 'none'}.\nCheck the env."
        )


def _same_input(first: Leaf, second: Leaf) -> bool:
    vectors = all(isinstance(x.space, Box) and len(x.shape) <= 1 for x in (first, second))
    return bool(first.space == second.space) or (vectors and first.shape == second.shape)


def fit_to_vector_env(config: Config, env: BatchedEnv | None, overrides: list[str]) -> Config:
    """A user's vector env has its own number of envs."""
    if not isinstance(env, VectorEnvs) or env.num_envs == config.env.num_envs:
        return config
    if any(override.startswith("env.num_envs=") for override in overrides):
        raise UserError(
            f"env.num_envs has no effect: the vector env has {env.num_envs}. Remove it."
        )
    values = config.to_dict()
    values["env"]["num_envs"] = env.num_envs
    return parse(values)
