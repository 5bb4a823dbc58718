"""DYNA: its wall time beside SAC's, and its return against real steps beside PPO's and A3C's."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean

from launch import ROOT, measured, ours, peer, side_by_side
from tables import header, over_seeds, row

from torchpolicy.reports.curves import draw

PENDULUM = "env.id=Pendulum-v1"
HOPPER = "env.id=Hopper-v5"
# For each env and loss: the overrides. The model-free losses get the longer runs that they need.
CURVES = {
    "Pendulum-v1": {
        "dyna": f"loss=dyna {PENDULUM} total_steps=2000 eval.every=250",
        "ppo": "experiment=ppo_pendulum eval.every=4000",
        "a3c": f"loss=a3c {PENDULUM} total_steps=100000 eval.every=4000",
    },
    "Hopper-v5": {
        "dyna": "experiment=dyna_hopper eval.every=5000",
        "ppo": f"loss=ppo {HOPPER} total_steps=100000 eval.every=5000",
        "a3c": f"loss=a3c {HOPPER} total_steps=100000 eval.every=5000",
    },
}


def dyna_speed(options: argparse.Namespace) -> None:
    """Seconds to a return of -200 on Pendulum-v1: our whole process, and SAC's training alone."""
    header("Seed", "SAC steps", "SAC seconds", "DYNA return", "DYNA seconds", "Share")
    for seed in range(options.repeats):
        sac = peer("sac", seed)
        run = "loss=dyna", PENDULUM, "total_steps=2000", f"seed={seed}"
        with tempfile.TemporaryDirectory() as folder:
            seconds = ours(*run, keep=Path(folder))["process_seconds"]
            evaluate = [sys.executable, "-m", "torchpolicy", "evaluate", folder, "--episodes=100"]
            score = measured(evaluate)[0].split()[2]
        share = f"{seconds / sac['seconds']:.2f}"
        row(seed, f"{sac['steps']:,}", f"{sac['seconds']:.0f}", score, f"{seconds:.0f}", share)


def dyna_curves(options: argparse.Namespace) -> None:
    """Evaluation return against real steps, on 3 seeds. Draws docs/dyna-ENV.png."""
    header("Env", "Loss", "Final return (each seed)", "Minutes a run")
    for env, losses in CURVES.items():
        with tempfile.TemporaryDirectory() as folder:
            groups = {}
            for loss, overrides in losses.items():
                groups[loss] = runs = [Path(folder, f"{loss}{seed}") for seed in range(3)]
                common = *overrides.split(), "eval.episodes=10", "threads=1"
                results = side_by_side(
                    lambda job: ours(*job[0], f"seed={job[1]}", keep=job[2]),
                    [(common, seed, run) for seed, run in enumerate(runs)],
                    2 if loss == "a3c" else 1,
                )
                minutes = mean(result["process_seconds"] for result in results) / 60
                finals = over_seeds([result["eval_return_mean"] for result in results])
                row(env, loss, finals, f"{minutes:.1f}")
            draw(groups, ROOT / f"docs/dyna-{env}.png", env, log_steps=env == "Pendulum-v1")
