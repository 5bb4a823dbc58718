"""What `torchpolicy evaluate`, `record` and `export` do."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from torchpolicy.agents import Player, check_counts
from torchpolicy.api import load
from torchpolicy.config.settings import Workload
from torchpolicy.devices import use_threads
from torchpolicy.errors import UserError
from torchpolicy.experience.camera import Camera
from torchpolicy.files import replacing
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs.video import WRITERS
from torchpolicy.training import plan


def evaluate(
    run: Path,
    checkpoint: str | None,
    episodes: int | None,
    seed: int | None,
    env: str | None,
    video: Path | None,
    video_episodes: int,
    trust: bool = False,
    overrides: Sequence[str] = (),
) -> None:
    if video is not None and video.suffix not in WRITERS:
        raise UserError(f"--video must end in {' or '.join(WRITERS)}, not {video.name}.")
    check_counts(seed, episodes=episodes, video_episodes=video_episodes)
    player = Player.of(run, env, overrides, seed, checkpoint, trust)
    policy = _prepare(player, env)
    result = player.evaluate(episodes)
    if video is not None:  # not sooner, since the env may allow one instance
        with (
            closing(Camera(policy, player.source, player.seed)) as camera,
            replacing(video) as file,
        ):
            writer = WRITERS[video.suffix](file, camera.fps)
            camera.film(video_episodes, writer.add)
            writer.close()
    for index, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True)):
        print(f"episode {index}: return {total:.2f}, length {length}")
    if result.cut:
        print(f"{result.cut} episodes were cut at {max(result.lengths):,} steps.")
    print(f"mean return {result.mean:.2f} +- {result.std:.2f} over {len(result.returns)} episodes")
    if video is not None:
        print(f"Video: {video}")


def record(
    run: Path,
    checkpoint: str | None,
    dataset: str,
    episodes: int,
    explore: bool,
    seed: int | None,
    env: str | None,
    trust: bool = False,
    overrides: Sequence[str] = (),
) -> None:
    check_counts(seed, episodes=episodes)
    player = Player.of(run, env, overrides, seed, checkpoint, trust, held_out=False)
    _prepare(player, env)
    path, returns = player.record(dataset, episodes, explore)
    print(f"Wrote {episodes} episodes, with mean return {np.mean(returns):.2f}, to {path}")
    print(f"Next: torchpolicy train loss=bc data.source={dataset}")


def export(run: Path, checkpoint: str | None, output: Path, trust: bool = False) -> None:
    path = load(run, checkpoint, trust=trust).export_model(output)
    print(f"Wrote {path}. Its actions match the policy's.")


def _prepare(player: Player, env: str | None) -> TorchPolicy:
    policy = player.agent
    assert isinstance(policy, TorchPolicy)
    if env is not None and policy.config.env.kwargs:
        print(f"{env} is made as it is registered, without the run's env.kwargs.")
    use_threads(plan.threads(policy, Workload()))
    return policy
