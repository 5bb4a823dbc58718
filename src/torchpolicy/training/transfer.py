"""Checks that a saved policy, a config and an env belong together."""

from pathlib import Path

from torchpolicy.config.schema import Config
from torchpolicy.config.validation import parse
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints
from torchpolicy.spaces.leaves import Leaves, Spaces

_MAY_DIFFER = {"sequence_length", "init_log_std"}  # these give no other meaning to the weights


def initialize_from(policy: TorchPolicy, path: Path) -> None:
    """Takes the weights and normalisers of another run."""
    saved = checkpoints.read(checkpoints.find(path))
    # The weights do not depend on masks, so a new run may begin or cease to use them.
    check_spaces(spaces_of(saved)._replace(masked=policy.spaces.masked), policy.spaces, path)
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
            return policy.set_weights(saved["weights"])
        except UserError as error:
            differences = [str(error).rstrip(".")]
    raise UserError(
        f"the model differs from the one in {path}: {'; '.join(differences)}.\n"
        "Give the model settings of that run; its .hydra/config.yaml lists them."
    )


def check_spaces(saved: Spaces, current: Spaces, path: Path) -> None:
    for kind in ("observation", "action"):
        theirs, ours = getattr(saved, kind), getattr(current, kind)
        # Dict spaces compare equal in any order, but the order decides the network's inputs.
        if theirs != ours or list(Leaves(kind, theirs)) != list(Leaves(kind, ours)):
            raise UserError(
                f"the env's {kind} space is {ours}, but the policy in {path} has {theirs}.\n"
                "Check env.id, env.kwargs and env.wrappers."
            )
    if saved.masked != current.masked:
        raise UserError(
            f"the policy in {path} was trained {'with' if saved.masked else 'without'} action "
            f"masks, but the env gives {'some' if current.masked else 'none'}.\nCheck the env."
        )


def fit_to_vector_env(config: Config, env: BatchedEnv, overrides: list[str]) -> Config:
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
