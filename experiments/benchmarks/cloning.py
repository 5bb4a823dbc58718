"""The benchmarks of behaviour cloning, and of fine-tuning a clone."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from launch import QUICK_PPO, best_threads, evaluated, measured, ours, peer, side_by_side
from tables import header, over_seeds, rate, row, spread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import random_return

THOROUGH = ("eval.every=0", "eval.episodes=50", "threads=1")
# For each env: how many seeds to clone with, and how its expert is trained.
EXPERTS = {
    "CartPole-v1": (5, f"{QUICK_PPO} total_steps=50000"),
    "Pendulum-v1": (5, "experiment=ppo_pendulum"),
    "Hopper-v5": (3, f"{QUICK_PPO} env.id=Hopper-v5 total_steps=300000"),
    "HalfCheetah-v5": (3, f"{QUICK_PPO} env.id=HalfCheetah-v5 total_steps=300000"),
}


def synthetic(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((rows, 17), np.float32)
    actions = np.tanh(obs @ rng.standard_normal((17, 6), np.float32) / 4)
    np.savez(path, observations=obs, actions=actions, terminals=np.arange(rows) % 1000 == 999)
    return path


def cloning_speed(options: argparse.Namespace) -> None:
    """S5: samples per second on 17 -> 6 in minibatches of 256, and how that scales."""
    with tempfile.TemporaryDirectory() as folder:
        files = {n: synthetic(Path(folder, f"{n}.npz"), n) for n in (10_000, 100_000, 1_000_000)}
        their_run = partial(peer, "d3rlpy", "bc", files[100_000])
        threads = best_threads(lambda count: their_run(count, 200))
        theirs, mine = [], []
        for _ in range(options.repeats):
            theirs.append(their_run(threads, 1000))
            same_work = "loss=bc", f"data.source={files[100_000]}", "data.validation_ratio=0"
            mine.append(ours(*same_work))
        header("d3rlpy", "torchpolicy", "Ratio")
        row(
            spread(theirs),
            f"{spread(mine)}, {mine[0]['update_mode']}",
            f"{rate(mine) / rate(theirs):.1f}x",
        )
        header("Rows", "File MB", "Seconds for 5 epochs", "Whole process", "Peak MB")
        for rows, file in files.items():
            result = ours("loss=bc", f"data.source={file}", "epochs=5")
            seconds = (f"{result[key]:.2f}" for key in ("train_seconds", "process_seconds"))
            row(
                f"{rows:,}",
                f"{file.stat().st_size / 2**20:.0f}",
                *seconds,
                f"{result['peak_mb']:.0f}",
            )


def demonstrations(folder: Path, overrides: str) -> tuple[float, str]:
    """Trains a policy and records 25 episodes. Returns its return, and the dataset's override."""
    result = ours(*overrides.split(), *THOROUGH, keep=folder / "teacher")
    record = [sys.executable, "-m", "torchpolicy", "record", folder / "teacher"]
    measured([*record, "--dataset", "demo-v0"], MINARI_DATASETS_PATH=str(folder))
    return result["eval_return_mean"], f"data.source={folder / 'demo-v0'}"


def cloning_returns(options: argparse.Namespace) -> None:
    """Clones of 25 episodes, with defaults. Each plays the same 50 episodes as its expert."""
    header("Env", "Random", "Expert", "Clone (each seed)", "Score", "Seconds to clone")

    def measure(env_id: str) -> tuple:
        seeds, overrides = EXPERTS[env_id]
        with tempfile.TemporaryDirectory() as name:
            expert, source = demonstrations(folder := Path(name), overrides)
            quick = "loss=bc", source, "eval.episodes=1", "threads=1"
            runs = [ours(*quick, f"seed={s}", keep=folder / str(s)) for s in range(seeds)]
            clones = [evaluated(folder / str(seed), 50, 0) for seed in range(seeds)]
        floor, seconds = random_return(env_id), mean(run["process_seconds"] for run in runs)
        score = (mean(clones) - floor) / (expert - floor)
        return (
            env_id,
            f"{floor:.4g}",
            f"{expert:.4g}",
            over_seeds(clones),
            f"{score:.2f}",
            f"{seconds:.0f}",
        )

    for cells in side_by_side(measure, reversed(EXPERTS)):
        row(*cells)


def fine_tuning(options: argparse.Namespace) -> None:
    """200,000 steps of PPO on Hopper-v5 from a mediocre clone, evaluated every 10,000."""
    header("Seed", "Clone", "Lowest", "Final", "From scratch", "Lowest trial")
    with tempfile.TemporaryDirectory() as name:
        _, source = demonstrations(
            folder := Path(name), f"{QUICK_PPO} env.id=Hopper-v5 total_steps=60000"
        )

        def measure(seed: int) -> tuple:
            common = f"seed={seed}", "threads=1"
            clone = ours("loss=bc", source, *common, keep=folder / f"clone{seed}")
            common += *QUICK_PPO.split(), "total_steps=200000"
            start = f"init_from={folder}/clone{seed}", "eval.every=10000"
            ours(*common, *start, keep=folder / f"tuned{seed}")
            events = EventAccumulator(str(folder / f"tuned{seed}")).Reload()
            curve = [event.value for event in events.Scalars("eval/return")]
            scratch = ours(*common, "env.id=Hopper-v5", "eval.every=0")
            values = clone["eval_return_mean"], min(curve), curve[-1], scratch["eval_return_mean"]
            values += (min(event.value for event in events.Scalars("fine_tune/trial_return")),)
            return seed, *(f"{value:.0f}" for value in values)

        for cells in side_by_side(measure, range(3)):
            row(*cells)
