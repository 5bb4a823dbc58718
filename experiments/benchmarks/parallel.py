"""What workers, sweeps and engines gain from more processes, and what each update costs them."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from launch import QUICK_PPO, ROOT, UNEVALUATED, chosen, measured, ours
from tables import header, rate, row, spread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import TENSOR_WORKLOADS, WORKLOADS

TRAIN = "-m", "torchpolicy", "train", "eval.every=0"
DIVIDED = {
    **{
        x: [*WORKLOADS[x].overrides(), f"total_steps={WORKLOADS[x].steps}"]
        for x in ("S1", "S2", "wide")
    },
    "S4": [*TENSOR_WORKLOADS["S4"].overrides("tensor"), "total_steps=1638400"],
    "hopper-defaults": ["loss=ppo", "env.id=Hopper-v5", "total_steps=40960"],
}


def scaling(options: argparse.Namespace) -> None:
    """A3C with two workers against one, each at S1's sizes."""
    header("A3C", "1 worker", "2 workers", "Ratio")
    sizes = "loss=a3c", "env.backend=sync", "env.num_envs=8", "rollout_length=5", *UNEVALUATED
    for compile_choice in ("auto", "true"):
        one, two = [], []
        for _ in range(options.repeats):
            for workers, results in ((1, one), (2, two)):
                steps = f"total_steps={150_000 * workers}"
                results.append(
                    ours(*sizes, steps, f"workers={workers}", f"compile={compile_choice}")
                )
        row(two[0]["update_mode"], spread(one), spread(two), f"{rate(two) / rate(one):.2f}x")


def workers(options: argparse.Namespace) -> None:
    """Compiled A2C and PPO with two workers against one; and the same beside a busy process."""
    header("Workload", "1 worker", "2 workers", "Ratio", "Ratio beside a busy process")
    for name, overrides in chosen(DIVIDED, options.only).items():
        run = *overrides, *UNEVALUATED, "compile=true"
        one, two = _in_turns(run, options.repeats)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                crowded = [rate(each) for each in _in_turns(run, 1)]
            finally:
                busy.kill()
        ratios = rate(two) / rate(one), crowded[1] / crowded[0]
        row(name, spread(one), spread(two), *(f"{ratio:.2f}x" for ratio in ratios))


def _in_turns(run: tuple[str, ...], repeats: int) -> tuple[list[dict], list[dict]]:
    results = [ours(*run, f"workers={count}") for count in (1, 2) * repeats]
    return results[::2], results[1::2]


def sweep(options: argparse.Namespace) -> None:
    """Seconds for a whole sweep of 8 seeds of PPO on CartPole, each of 50,000 steps."""
    header("Serial", "joblib, 2 jobs", "Ratio")
    seconds = []
    for launcher in (
        ["hydra/launcher=basic"],
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    ):
        with tempfile.TemporaryDirectory() as folder:
            jobs = (
                "-m",
                *QUICK_PPO.split(),
                "total_steps=50000",
                "seed=range(8)",
                f"hydra.sweep.dir={folder}",
            )
            command = [sys.executable, *TRAIN, *jobs, *launcher]
            seconds.append(measured(command)[1]["process_seconds"])
    row(*(f"{each:.1f}" for each in seconds), f"{seconds[0] / seconds[1]:.2f}x")


def engines(options: argparse.Namespace) -> None:
    """CartPole, traced. All runs stay in a network with no way out."""
    header("Run", "Steps a second", "Microseconds an update", "Of them, in the all-reduce")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    runs = {
        "A3C, 2 workers, local": [*TRAIN, "total_steps=200000"],
        "A3C, 2 workers, Ray": [*TRAIN, "total_steps=100000", "engine=ray"],
        "PPO, 1 process": [*TRAIN, *QUICK_PPO.split(), "total_steps=50000"],
        "PPO, 2 ranks": [*torchrun, *TRAIN, *QUICK_PPO.split(), "total_steps=100000"],
    }
    for name, arguments in runs.items():
        with tempfile.TemporaryDirectory() as home:
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            command = [sys.executable, ROOT / "tests/offline.py", *arguments]
            quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            measured(
                [*command, f"hydra.run.dir={home}/run"], HOME=home, GLOO_SOCKET_IFNAME="lo", **quiet
            )
            result = json.loads(Path(home, "run/result.json").read_text())
            waits = ""
            if result["ranks"] > 1:
                events = EventAccumulator(f"{home}/run").Reload().Scalars("time/allreduce_latency")
                waits = f"{median(event.value for event in events) * 1e6:,.0f}"
        each = result["train_seconds"] / result["updates"] * 1e6
        row(name, f"{result['steps_per_second']:,.0f}", f"{each:,.0f}", waits)
