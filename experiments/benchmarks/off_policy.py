"""SAC and DQN: their speed, their replay's memory, and their curves beside SB3's."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from launch import ROOT, UNEVALUATED, best_threads, chosen, ours, peer
from learning import LEARNING, RUNS, finished
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tables import header, rate, row, spread

import torchpolicy

_SB3_SAC = (
    "model.hidden=[256,256] model.critic_hidden=[256,256] minibatch_size=256 loss.n_step=1 "
    "model.layer_norm=false model.critic_layer_norm=false groups.actor.every=1 "
    "groups.temperature.every=1"
)
_SB3_DQN = (
    "model.hidden=[64,64] minibatch_size=32 loss.n_step=1 model.layer_norm=false "
    "model.dueling=false loss.double=false grad_clip=10"
)
# For each row: the loss, the env, our further overrides, and the steps that the peer and we take.
OFF_POLICY = {
    "S8": ("sac", "Hopper-v5", _SB3_SAC, 1000, 3000),
    "S9": ("sac", "Hopper-v5", "", 1000, 10_000),
    "S10": ("dqn", "CartPole-v1", _SB3_DQN, 25_000, 100_000),
}
# For each pair of panels: our row of `returns`, and SB3's loss, env and steps.
BESIDE_SB3 = {
    "short-hopper": ("sac", "Hopper-v5", 30_000),
    "dqn-cartpole": ("dqn", "CartPole-v1", 50_000),
}


def off_policy_speed(options: argparse.Namespace) -> None:
    """Steady-state steps a second beside SB3 and SBX, each with its defaults."""
    header("Workload", "SB3", "SBX", "Traced", "Compiled", "Peak MB: SB3, traced, compiled")
    for name, (loss, env, sizes, theirs, steps) in chosen(OFF_POLICY, options.only).items():
        timed = f"loss={loss}", f"env.id={env}", *sizes.split(), *UNEVALUATED, "replay.start=0"
        timed += f"total_steps={steps}", "checkpoint.every=0"
        timed += ("replay.updates_per_step=1",) if loss == "sac" else ()  # as in a longer run

        def their_run(library: str, threads: int, steps: int = theirs, task=(loss, env)) -> dict:
            return peer("sb3", "off_policy", library, *task, threads, steps)

        threads = best_threads(partial(their_run, "sb3", steps=theirs // 5))
        sides: list[list[dict]] = [[], [], [], []]
        for _ in range(options.repeats):
            sides[0].append(their_run("sb3", threads))
            sides[1].append(their_run("sbx", 1))
            sides[2].append(
                ours(*timed, CXX="no-compiler", TORCHINDUCTOR_CACHE_DIR=str(RUNS / "none"))
            )
            sides[3].append(ours(*timed, "compile=true"))
        sb3, sbx, *mine = sides
        ratios = (f"{spread(each)}: {rate(each) / rate(sb3):.1f}x" for each in mine)
        peaks = ", ".join(f"{each[-1]['peak_mb']:.0f}" for each in (sb3, *mine))
        row(name, spread(sb3), spread(sbx), *ratios, peaks)


def replay_memory(options: argparse.Namespace) -> None:
    """Peak MB with Atari-sized stacks of frames, as the replay fills and after it is full."""
    header("Capacity", "Steps", "Peak MB", "Replay's file, MB")
    frames = "loss=dqn", "env.id=workloads:Frames-v0", "env.num_envs=16", "eval.episodes=0"
    quick = "exploration=random", "replay.updates_per_step=0.0001", "checkpoint.every=0"
    for capacity, steps in ((50_000, 50_000), (50_000, 250_000), (1_000_000, 1_000_000)):
        run = RUNS / "replay"
        result = ours(
            *frames, *quick, f"replay.capacity={capacity}", f"total_steps={steps}", keep=run
        )
        (file,) = run.glob("checkpoints/replay-*")
        row(f"{capacity:,}", f"{steps:,}", f"{result['peak_mb']:.0f}", file.stat().st_size // 2**20)
        shutil.rmtree(run)


def sb3_curves(options: argparse.Namespace) -> None:
    """Trains SB3 with its defaults on one core, for `off_policy_curves`."""
    for name, task in chosen(BESIDE_SB3, options.only).items():
        (folder := RUNS / f"sb3-{name}").mkdir(parents=True, exist_ok=True)
        for seed in range(options.repeats):
            result = peer("sb3", "curve", *task, seed)
            (folder / f"{seed}.json").write_text(json.dumps(result))
            print(
                name, seed, f"{result['return']:.0f} in {result['seconds'][-1]:.0f} s", flush=True
            )


def _our_curve(run: Path) -> dict:
    logged = torchpolicy.history(run)
    steps, rates = logged["time/steps_per_second"]
    seconds, (at, returns) = np.cumsum(np.diff(steps, prepend=0) / rates), logged["episode/return"]
    return {"steps": at, "seconds": np.interp(at, steps, seconds), "returns": returns}


def off_policy_curves(options: argparse.Namespace) -> None:
    """Draws docs/curves-off-policy.png from the runs of `returns` and `sb3_curves`."""
    figure = Figure(figsize=(10, 3.4 * len(BESIDE_SB3)), layout="constrained")
    for panels, name in zip(figure.subplots(len(BESIDE_SB3), 2), BESIDE_SB3, strict=True):
        theirs = [json.loads(x.read_text()) for x in sorted(RUNS.glob(f"sb3-{name}/*.json"))]
        sides = {"torchpolicy": [*map(_our_curve, finished(name))], "SB3": theirs}
        if not all(sides.values()):
            return print(f"This needs `returns sb3_curves --only {name}` first.")
        for axes, clock in zip(panels, ("steps", "seconds"), strict=True):
            for color, (label, curves) in zip(("C0", "C1"), sides.items(), strict=True):
                for curve in curves:
                    axes.plot(*_smoothed(curve, clock), color=color, linewidth=1)
                axes.plot([], color=color, label=f"{label} (n={len(curves)})")
            axes.set(
                xlabel=clock, ylabel="training return", title=LEARNING[name][1].rpartition(" ")[0]
            )
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        panels[0].legend(frameon=False)
    figure.savefig(file := ROOT / "docs/curves-off-policy.png", dpi=110)
    return print(file)


def _smoothed(curve: dict, clock: str) -> np.ndarray:
    """Means over each twentieth of the run."""
    steps, points = np.array(curve["steps"]), np.array([curve[clock], curve["returns"]])
    bins = (steps - 1) * 20 // steps[-1]
    return np.array([points[:, bins == each].mean(1) for each in np.unique(bins)]).T
