"""Checks that a saved policy, a config and an env belong together."""

from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box, Space

from torchpolicy.algorithms.fine_tuning import widen
from torchpolicy.config.schema import ACTOR_CRITIC, Config, ModelConfig
from torchpolicy.config.targets import is_built_in
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.policy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints
from torchpolicy.spaces.leaves import Arrays, Leaf, Leaves, Spaces
from torchpolicy.spaces.observations import is_image
from torchpolicy.training.action_bounds import in_other_bounds

# These give no other meaning to the weights.
_MAY_DIFFER = {"sequence_length", "init_log_std", "learn_std"}
OF_AN_ACTOR = (
    *("encoder", "hidden", "activation", "components"),
    *("normalize_observations", "normalize_images"),
)
IMPLICIT = "torchpolicy.models.ImplicitActorCritic"


def adopts(config: Config, source: Config) -> bool:
    """Whether a run takes only the actor of the `source`, whose model is of another kind."""
    if not config.traits.values_actions or config.model.target == source.model.target:
        return False
    model = source.model
    if not _has_plain_actor(model) or model.core or model.prev_reward or model.critic_only:
        raise UserError(
            f"loss={config.loss.algorithm} can start from a run of its own model, or of the "
            f"built-in actor-critic with no memory, but {config.init_from} has another.\n"
            "Record that run, and pass the dataset as data.source."
        )
    if model.components > 1 and config.model.target != IMPLICIT:
        raise UserError(
            f"loss={config.loss.algorithm} cannot start from a mixture, as {config.init_from} has."
            "\nUse loss=ppo."
        )
    return is_built_in(config.model)


def _has_plain_actor(model: ModelConfig) -> bool:
    is_actor_critic = model.target in (ACTOR_CRITIC, IMPLICIT)
    return is_actor_critic and not (model.prev_action or model.distribution)


def _guessed_spaces(state: dict[str, Any]) -> bool:
    return not state["has_critic"] and state["config"]["env"]["id"] is None


def read_start(config: Config) -> dict[str, Any] | None:
    return None if config.init_from is None else checkpoints.load(Path(config.init_from))


def initialize_from(policy: TorchPolicy, saved: dict[str, Any], path: Path) -> None:
    """Takes the weights and normalisers of another run."""
    # The weights do not depend on masks, so a new run may begin or cease to use them.
    spaces, weights = spaces_of(saved)._replace(masked=policy.spaces.masked), saved["weights"]
    if _guessed_spaces(saved) and _has_plain_actor(model := parse(saved["config"]).model):
        spaces, weights = in_other_bounds(spaces, weights, model, policy.spaces.action)
    check_spaces(spaces, policy.spaces, path, saved)
    theirs, ours = (
        config.model.model_dump(by_alias=True) for config in (parse(saved["config"]), policy.config)
    )
    # A user's own keys may be anything, such as a dropout rate; the weights' shapes check those.
    ignored = {*_MAY_DIFFER, *policy.config.model.options}
    if "cnn" not in (theirs["encoder"], ours["encoder"]) or policy.network.has_images:
        ignored.add("encoder")  # where it matters, it changes the weights' names
    if takes_actor := adopts(policy.config, parse(saved["config"])):
        ignored |= ours.keys() - {*OF_AN_ACTOR}
    differences = [
        f"model.{key} is {ours[key]} here and {theirs[key]} there"
        for key in ours
        if key in theirs and key not in ignored and ours[key] != theirs[key]
    ]
    if not differences:
        try:
            policy.set_weights(_adopted(policy, weights) if takes_actor else weights)
            if policy.config.fine_tune is not None:
                widen(policy, policy.config.fine_tune.min_std)
            return
        except UserError as error:
            differences = [str(error).rstrip(".")]
    if theirs["_target_"] != ours["_target_"] and all(
        x["_target_"].startswith("torchpolicy.") for x in (theirs, ours)
    ):
        raise UserError(
            f"{path} has another kind of model, {theirs['_target_']}.\n"
            "Record that run, clone it with loss=bc, and start from the clone."
        )
    raise UserError(
        f"the model differs from the one in {path}: {'; '.join(differences)}.\n"
        "Give the model settings of that run; its .hydra/config.yaml lists them."
    )


def _adopted(policy: TorchPolicy, weights: Arrays) -> Arrays:
    model: Any = policy.model
    model.adopt({name.removeprefix("model."): torch.tensor(x) for name, x in weights.items()})
    inputs = {name: x for name, x in weights.items() if name.startswith("preprocessors.")}
    return policy.get_weights() | inputs


def check_spaces(
    saved: Spaces,
    current: Spaces,
    path: Path | str,
    state: dict[str, Any] | None = None,
    only_acts: bool = False,
) -> None:
    """With the checkpoint's `state`, allows for bounds that were guessed from data."""
    fix, any_bounds = "Check env.id, env.kwargs and env.wrappers.", only_acts
    if state and _guessed_spaces(state):
        fix = "It was trained with no env, so its spaces may be guesses: train it with env.id=ID."
        any_bounds = True
        if only_acts and _lies_within(saved.action, current.action):
            saved = saved._replace(action=current.action)
    if difference := misfit(saved, current, any_bounds):
        raise UserError(f"the env does not fit the policy in {path}: {difference}.\n{fix}")


def _lies_within(guessed: Space, real: Space) -> bool:
    def fits(inner: Any, outer: Any) -> bool:
        both = isinstance(inner, Box) and isinstance(outer, Box)
        return bool(
            outer.contains(inner.low) and outer.contains(inner.high) if both else inner == outer
        )

    inner, outer = Leaves("", guessed), Leaves("", real)
    return list(inner) == list(outer) and all(fits(inner[k].space, outer[k].space) for k in inner)


def misfit(policy: Spaces, env: Spaces, any_bounds: bool) -> str | None:
    """With `any_bounds`, those of observed vectors may differ, since the network ignores them."""
    for kind in ("observation", "action"):
        expected, found = getattr(policy, kind), getattr(env, kind)
        theirs, ours = Leaves(kind, expected), Leaves(kind, found)
        # Dict spaces compare equal in any order, but the order decides the network's inputs.
        fits = list(theirs) == list(ours)
        if fits and any_bounds and kind == "observation":
            fits = all(_same_input(theirs[name], ours[name]) for name in ours)
        elif fits:
            fits = expected == found
        if not fits:
            return f"the env's {kind} space is {found}, but the policy has {expected}"
    if policy.masked != env.masked:
        return (
            f"the policy is trained {'with' if policy.masked else 'without'} action masks, but "
            f"the env gives {'some' if env.masked else 'none'}"
        )
    return None


def _same_input(first: Leaf, second: Leaf) -> bool:
    vectors = all(x.is_box and not is_image(x, "auto") for x in (first, second))
    return bool(first.space == second.space) or (vectors and first.shape == second.shape)
