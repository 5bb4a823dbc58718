"""What `torchpolicy evaluate`, `record` and `export` do."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchpolicy.api import load
from torchpolicy.data.minari_format import write_minari
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.files import replacing
from torchpolicy.runs.video import WRITERS
from torchpolicy.seeding import seed_globals
from torchpolicy.training import plan
from torchpolicy.training.evaluation import Evaluator, episode_seed
from torchpolicy.training.filming import Camera
from torchpolicy.training.recording import record_episodes
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.transfer import check_spaces


def evaluate(
    run: Path,
    checkpoint: str | None,
    episodes: int | None,
    seed: int | None,
    env: str | None,
    video: Path | None,
    video_episodes: int,
) -> None:
    if video is not None and video.suffix not in WRITERS:
        raise UserError(f"--video must end in {' or '.join(WRITERS)}, not {video.name}.")
    policy, source, seed = _open(run, checkpoint, env, seed, episodes, video_episodes)
    config = policy.config
    episodes = episodes or config.eval.episodes or 10
    with ExitStack() as stack:
        envs = source.open(min(episodes, config.env.num_envs), partial(episode_seed, seed))
        stack.callback(envs.close)
        check_spaces(policy.spaces, envs.spaces, run, config.to_dict())
        if video is not None:
            camera = stack.enter_context(closing(Camera(policy, source, seed)))
            with replacing(video) as file:
                writer = WRITERS[video.suffix](file, camera.fps)
                camera.film(video_episodes, config.eval.max_steps, writer.add)
                writer.close()
        result = Evaluator(policy, envs, seed).run(episodes, config.eval.max_steps, StopRequest())
    assert result is not None
    for index, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True)):
        print(f"episode {index}: return {total:.2f}, length {length}")
    if result.cut:
        print(f"{result.cut} episodes were cut at {config.eval.max_steps:,} steps.")
    mean, std = np.mean(result.returns), np.std(result.returns)
    print(f"mean return {mean:.2f} +- {std:.2f} over {episodes} episodes")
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
) -> None:
    policy, source, seed = _open(run, checkpoint, env, seed, episodes, in_process=True)
    batch, returns = source.open(1, lambda row: seed), []
    if batch.num_envs > 1:
        raise UserError(f"{batch.name} is a vector env, but `record` needs a single one.")

    def counted() -> Iterator[dict[str, Any]]:
        for episode in record_episodes(policy, batch, episodes, seed, explore):
            returns.append(episode["rewards"].sum())
            yield episode

    with closing(batch):
        check_spaces(policy.spaces, batch.spaces, run, policy.config.to_dict())
        named = source.config.model_dump(by_alias=True, include={"id", "kwargs", "wrappers"})
        algorithm = f"torchpolicy {policy.config.loss.algorithm}"
        spec = batch.envs[0].spec if isinstance(batch, SyncEnvs) else None
        path = write_minari(dataset, counted(), batch.spaces, spec, named, algorithm)
    print(f"Wrote {episodes} episodes, with mean return {np.mean(returns):.2f}, to {path}")
    print(f"Next: torchpolicy train loss=bc data.source={dataset}")


def export(run: Path, checkpoint: str | None, output: Path) -> None:
    path = load(run, checkpoint).export_model(output)
    print(f"Wrote {path}. Its actions match the policy's.")


def _open(
    run: Path,
    checkpoint: str | None,
    env: str | None,
    seed: int | None,
    *counts: int | None,
    in_process: bool = False,
) -> tuple[TorchPolicy, EnvSource, int]:
    if any(count is not None and count < 1 for count in counts) or (seed or 0) < 0:
        raise UserError("a number of episodes must be at least 1, and --seed at least 0.")
    policy = load(run, checkpoint)
    config = policy.config
    if (env or config.env.id) is None:
        raise UserError("this run names no env.\nGive one with --env ID or --env MODULE:ID.")
    torch.set_num_threads(plan.threads(policy))
    seed_globals(seed := config.seed if seed is None else seed)
    changes = {"id": env or config.env.id} | ({"backend": "auto"} if in_process else {})
    return (
        policy,
        EnvSource(config.env.model_copy(update=changes), eager=config.compile is False),
        seed,
    )
