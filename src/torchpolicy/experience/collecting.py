"""Opens a run's envs, with the kind of rollout that suits them."""

from collections.abc import Callable

from torchpolicy.config.arguments import loss_of
from torchpolicy.config.schema import Config
from torchpolicy.config.targets import locate
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.experience.rollout import Context, Rollout
from torchpolicy.experience.stepped_rollout import SteppedRollout
from torchpolicy.experience.tensor_rollout import TensorRollout
from torchpolicy.losses.interface import needs_of
from torchpolicy.seeding import Stream
from torchpolicy.spaces.columns import NEXT, info_keys
from torchpolicy.spaces.masks import MASK


def needed_columns(config: Config, *more: str) -> frozenset[str]:
    """By the loss and the post-processing step."""
    columns = needs_of(loss_of(config)[0]).union(more)
    if (postprocess := getattr(config.settings, "postprocess", None)) is not None:
        columns |= needs_of(locate("postprocess", postprocess))
    return columns | {NEXT + MASK} if "next_obs" in columns else columns


def open_rollout(context: Context, source: EnvSource, seed: Callable[..., int]) -> Rollout:
    """`seed` takes a `Stream`, and perhaps a row."""
    count, ranks = context.policy.config.env.num_envs, context.ranks
    part = ranks.part_of(count)[0] if ranks.workers > 1 else None
    env = source.open_for_training(count, lambda row: seed(Stream.ENVS, row), part)
    env.watch(info_keys(context.columns))
    if isinstance(env, TensorEnvs):
        return TensorRollout(context, env, seed(Stream.ACTIONS))
    return SteppedRollout(context, env, seed(Stream.ACTIONS))
