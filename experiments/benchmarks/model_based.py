"""DYNA: its maze, sparse rewards, and its curves beside SAC's."""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from launch import ROOT, UNEVALUATED, evaluated, ours, peer, side_by_side
from learning import LEARNING, finished
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tables import header, over_seeds, row

import torchpolicy
from torchpolicy.runs import checkpoints

SPARSE = {"worlds:Rooms-v0": 3000, "worlds:GridRooms-v0": 3000, "MountainCarContinuous-v0": 3000}


def maze(options: argparse.Namespace) -> None:
    """The final policy's steps to the goal of Sutton and Barto's maze, after 3,000 real ones."""
    header("Observation", "Mean (each seed)", "Seconds a run")

    def measure(seen_as: str) -> tuple:
        lengths, task = [], ("loss=dyna", "env.id=worlds:DynaMaze-v0", "total_steps=3000")
        for seed in range(10):
            with tempfile.TemporaryDirectory() as run:
                more = f"+env.kwargs.seen_as={seen_as}", f"seed={seed}"
                result = ours(*task, *more, *UNEVALUATED, keep=Path(run))
                lengths.append(result["eval_env_steps"])
        return seen_as, over_seeds(lengths), f"{result['process_seconds']:.0f}"

    for cells in side_by_side(measure, ("number", "pair")):
        row(*cells)


def _goals_at_random(env_id: str, steps: int, seed: int) -> int:
    env, goals = gym.make(env_id), 0
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(steps):
        is_there, is_cut = env.step(env.action_space.sample())[2:4]
        goals += bool(is_there)
        if is_there or is_cut:
            env.reset()
    return goals


def goals_of_dyna(env_id: str, seed: int) -> int:
    with tempfile.TemporaryDirectory() as run:
        task = "loss=dyna", f"env.id={env_id}", f"total_steps={SPARSE[env_id]}", f"seed={seed}"
        ours(*task, "eval.episodes=0", "threads=1", keep=Path(run))
        saved = checkpoints.load(Path(run), "latest")["training"]["algorithm"]
    return saved["replay"]["columns"]["terminated"].sum().item()


def sparse(options: argparse.Namespace) -> None:
    """How often a run's real steps reach the only reward, beside 50 runs of random actions."""
    header("Env", "Steps", "Random: runs that do, mean times", "DYNA: times (each seed)")
    for env_id, steps in SPARSE.items():
        random = np.array([_goals_at_random(env_id, steps, seed) for seed in range(50)])
        goals = side_by_side(lambda seed, name=env_id: goals_of_dyna(name, seed), range(5))
        row(
            env_id,
            f"{steps:,}",
            f"{(random > 0).mean():.0%}, {random.mean():.1f}",
            over_seeds(goals),
        )


def dyna_curves(options: argparse.Namespace) -> None:
    """Draws docs/curves-dyna.png from the dyna- and thrifty- runs of `returns`."""
    tasks = [name.partition("-")[2] for name in LEARNING if name.startswith("thrifty-")]
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for axes, task in zip(panels, tasks, strict=False):
        for color, kind in ("C0", "dyna"), ("C1", "thrifty"):
            curves = [torchpolicy.history(run)["eval/return"] for run in finished(f"{kind}-{task}")]
            if not curves:
                return print(f"This needs `returns --only {kind}-{task}` first.")
            *label, env, _ = LEARNING[f"{kind}-{task}"][1].split()
            for curve in curves:
                axes.plot(*curve, color=color, linewidth=0.6, alpha=0.4)
            means = np.mean([np.interp(curves[0][0], *curve) for curve in curves], axis=0)
            axes.plot(
                curves[0][0], means, color=color, label=f"{' '.join(label)} (n={len(curves)})"
            )
        axes.set(xlabel="real env steps", ylabel="evaluation return", title=env.partition("=")[2])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, fontsize=7)
    panels[-1].set_axis_off()
    figure.savefig(file := ROOT / "docs/curves-dyna.png", dpi=100)
    return print(file)


def dyna_speed(options: argparse.Namespace) -> None:
    """Seconds to a return of -200 on Pendulum-v1: our whole process, and SAC's training alone."""
    header("Seed", "SAC steps", "SAC seconds", "DYNA return", "DYNA seconds", "Share")
    for seed in range(options.repeats):
        sac = peer("sb3", "sac", seed)
        with tempfile.TemporaryDirectory() as folder:
            run = *LEARNING["dyna-pendulum"][1].split(), f"seed={seed}"
            seconds = ours(*run, keep=Path(folder))["process_seconds"]
            score = evaluated(Path(folder), 100, seed)
        times = f"{sac['seconds']:.1f}", f"{score:.1f}", f"{seconds:.1f}"
        row(seed, f"{sac['steps']:,}", *times, f"{seconds / sac['seconds']:.2f}")
