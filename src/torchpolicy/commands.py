"""What `torchpolicy evaluate` and `torchpolicy export` do."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from torchpolicy.api import load
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.runs.files import replacing
from torchpolicy.runs.video import WRITERS
from torchpolicy.seeding import seed_globals
from torchpolicy.training import plan
from torchpolicy.training.evaluation import Evaluator, episode_seed
from torchpolicy.training.filming import Camera
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.transfer import check_spaces


def evaluate(
    run: Path,
    checkpoint: str,
    episodes: int | None,
    seed: int | None,
    env: str | None,
    video: Path | None,
    video_episodes: int,
) -> None:
    if video is not None and video.suffix not in WRITERS:
        raise UserError(f"--video must end in {' or '.join(WRITERS)}, not {video.name}.")
    if (episodes is not None and episodes < 1) or video_episodes < 1 or (seed or 0) < 0:
        raise UserError(
            "--episodes and --video-episodes must be at least 1, and --seed at least 0."
        )
    policy = load(run, checkpoint)
    config = policy.config
    if (env or config.env.id) is None:
        raise UserError("this run's env came from Python, so it has no id.\nGive --env MODULE:ID.")
    episodes, seed = episodes or config.eval.episodes, config.seed if seed is None else seed
    torch.set_num_threads(plan.threads(policy))
    seed_globals(seed)
    source = EnvSource(config.env.model_copy(update={"id": env or config.env.id}))
    with ExitStack() as stack:
        envs = source.open(min(episodes, config.env.num_envs), partial(episode_seed, seed))
        stack.callback(envs.close)
        check_spaces(policy.spaces, envs.spaces, run)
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


def export(run: Path, checkpoint: str, output: Path) -> None:
    path = load(run, checkpoint).export_model(output)
    print(f"Wrote {path}. Its actions match the policy's.")
