"""What `torchpolicy evaluate`, `record` and `export` do."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchpolicy.api import load
from torchpolicy.config.schema import EnvConfig
from torchpolicy.config.settings import Workload
from torchpolicy.config.trust import Origin
from torchpolicy.data.minari_format import write_minari
from torchpolicy.devices import use_threads
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.experience.camera import Camera
from torchpolicy.experience.evaluation import Evaluator, episode_seed
from torchpolicy.experience.recording import record_episodes
from torchpolicy.files import replacing
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs.video import WRITERS
from torchpolicy.seeding import seed_globals
from torchpolicy.training import plan
from torchpolicy.training.transfer import check_spaces


def evaluate(
    run: Path,
    checkpoint: str | None,
    episodes: int | None,
    seed: int | None,
    env: str | None,
    video: Path | None,
    video_episodes: int,
    trust: bool = False,
) -> None:
    if video is not None and video.suffix not in WRITERS:
        raise UserError(f"--video must end in {' or '.join(WRITERS)}, not {video.name}.")
    policy, source, seed = _open(run, checkpoint, env, seed, trust, episodes, video_episodes)
    config = policy.config
    count = episodes or config.eval.episodes or 10
    with closing(source.open(min(count, config.env.num_envs), partial(episode_seed, seed))) as envs:
        check_spaces(policy.spaces, envs.spaces, run, policy.state())
        evaluator = Evaluator(policy, envs, seed)
        result = evaluator.run(count, StopRequest(), all_episodes=episodes is not None)
    if video is not None:  # not sooner, since the env may allow one instance
        with closing(Camera(policy, source, seed)) as camera, replacing(video) as file:
            writer = WRITERS[video.suffix](file, camera.fps)
            camera.film(video_episodes, writer.add)
            writer.close()
    assert result is not None
    for index, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True)):
        print(f"episode {index}: return {total:.2f}, length {length}")
    if result.cut:
        print(f"{result.cut} episodes were cut at {evaluator.max_steps:,} steps.")
    mean, std = np.mean(result.returns), np.std(result.returns)
    print(f"mean return {mean:.2f} +- {std:.2f} over {len(result.returns)} episodes")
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
) -> None:
    policy, source, seed = _open(run, checkpoint, env, seed, trust, episodes, in_process=True)
    batch, returns = source.open(1, lambda row: seed), []
    if batch.num_envs > 1:
        raise UserError(f"{batch.name} is a vector env, but `record` needs a single one.")

    def counted() -> Iterator[dict[str, Any]]:
        for episode in record_episodes(policy, batch, episodes, seed, explore):
            returns.append(episode["rewards"].sum())
            yield episode

    with closing(batch):
        check_spaces(policy.spaces, batch.spaces, run, policy.state())
        named = source.config.model_dump(by_alias=True, include={"id", "kwargs", "wrappers"})
        algorithm = f"torchpolicy {policy.config.loss.algorithm}"
        spec = batch.envs[0].spec if isinstance(batch, SyncEnvs) else None
        path = write_minari(dataset, counted(), batch.spaces, spec, named, algorithm)
    print(f"Wrote {episodes} episodes, with mean return {np.mean(returns):.2f}, to {path}")
    print(f"Next: torchpolicy train loss=bc data.source={dataset}")


def export(run: Path, checkpoint: str | None, output: Path, trust: bool = False) -> None:
    path = load(run, checkpoint, trust=trust).export_model(output)
    print(f"Wrote {path}. Its actions match the policy's.")


def _open(
    run: Path,
    checkpoint: str | None,
    env: str | None,
    seed: int | None,
    trust: bool,
    *counts: int | None,
    in_process: bool = False,
) -> tuple[TorchPolicy, EnvSource, int]:
    if any(count is not None and count < 1 for count in counts) or (seed or 0) < 0:
        raise UserError("a number of episodes must be at least 1, and --seed at least 0.")
    policy = load(run, checkpoint, trust=trust)
    config, settings = policy.config, policy.config.env
    if env is not None:
        if settings.kwargs:
            print(f"{env} is made as it is registered, without the run's env.kwargs.")
        settings = settings.model_copy(update={"id": env, "kwargs": {}})
    if settings.id is None:
        raise UserError("this run names no env.\nGive one with --env ID or --env MODULE:ID.")
    Origin.of_run(run, trust).check_env(settings, given=EnvConfig(id=env, num_envs=1))
    if in_process:
        settings = settings.model_copy(update={"backend": "auto"})
    use_threads(plan.threads(policy, Workload()))
    source = EnvSource(settings, modes=policy.modes)
    seed_globals(seed := config.seed if seed is None else seed)
    return policy, source, seed
