"""Checks that a saved policy, a config and an env belong together."""

from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from torchpolicy.algorithms.fine_tuning import widen
from torchpolicy.config.schema import Config
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.policy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints
from torchpolicy.spaces.leaves import Leaf, Leaves, Spaces

# These give no other meaning to the weights.
_MAY_DIFFER = {"sequence_length", "init_log_std", "learn_std"}


def read_start(config: Config) -> dict[str, Any] | None:
    return None if config.init_from is None else checkpoints.load(Path(config.init_from))


def initialize_from(policy: TorchPolicy, saved: dict[str, Any], path: Path) -> None:
    """Takes the weights and normalisers of another run."""
    # The weights do not depend on masks, so a new run may begin or cease to use them.
    spaces = spaces_of(saved)._replace(masked=policy.spaces.masked)
    check_spaces(spaces, policy.spaces, path, saved)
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
    saved: Spaces, current: Spaces, path: Path, state: dict[str, Any] | None = None
) -> None:
    """With the checkpoint's `state`, allows for a clone that guessed its observations' bounds."""
    fix = "Check env.id, env.kwargs and env.wrappers."
    if state and not state["has_critic"] and state["config"]["env"]["id"] is None:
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
