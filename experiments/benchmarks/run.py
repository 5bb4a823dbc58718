"""Times torchpolicy beside its peers, and measures returns over seeds. Prints Markdown tables.

make benchmark ARGS='speed --only S1 S2'
"""

import argparse
import contextlib
import io
import tempfile

import numpy as np
import torch
from cloning import cloning_returns, cloning_speed, fine_tuning
from launch import CORES, install, ours, peer, side_by_side
from model_based import dyna_curves, dyna_speed
from parallel import engines, sweep
from tables import header, over_seeds, rate, row, spread
from workloads import LEARNING, WORKLOADS, microseconds_per_call

import torchpolicy

UNEVALUATED = ("eval.every=0", "eval.episodes=1")


def chosen(table: dict, only: list[str] | None) -> dict:
    return {name: item for name, item in table.items() if not only or name in only}


def speed(options: argparse.Namespace) -> None:
    """Steady-state steps per second. The sides take turns, so that they share any noise."""
    header("Workload", "SB3", "SBX", "Short run", "Ratio", "Long run", "Ratio", "Peak MB, ours/SB3")
    for name, work in chosen(WORKLOADS, options.only).items():
        timed = *work.overrides(), *UNEVALUATED, f"total_steps={work.steps}"
        # The peer's better thread count is found once, on a short trial.
        threads = max(
            {1, min(CORES, 8)},
            key=lambda count: peer("sb3", name, count, work.steps // 10)["steps_per_second"],
        )
        sb3, short, long = [], [], []
        for _ in range(options.repeats):
            sb3.append(peer("sb3", name, threads, work.steps // 4))
            short.append(ours(*timed))
            if work.model != "cnn":  # what `auto` does for a long run
                long.append(ours(*timed, "compile=true"))
        has_sbx = work.loss == "ppo" and work.model == "mlp"
        sbx = f"{rate([peer('sbx', name, 1, work.steps // 4)]):,.0f}" if has_sbx else ""
        cells = []
        for results in (short, long or short):
            mode = results[0]["update_mode"]
            cells += [f"{spread(results)}, {mode}", f"{rate(results) / rate(sb3):.1f}x"]
        memory = f"{(long or short)[-1]['peak_mb']:.0f}/{sb3[-1]['peak_mb']:.0f}"
        row(name, spread(sb3), sbx, *cells, memory)


def scaling(options: argparse.Namespace) -> None:
    """A3C with two workers against one, each at S1's sizes."""
    header("A3C", "1 worker", "2 workers", "Ratio")
    sizes = "loss=a3c", "env.num_envs=8", "rollout_length=5", *UNEVALUATED
    for compile_choice in ("auto", "true"):
        one, two = [], []
        for _ in range(options.repeats):
            for workers, results in ((1, one), (2, two)):
                steps = f"total_steps={150_000 * workers}"
                results.append(
                    ours(*sizes, steps, f"workers={workers}", f"compile={compile_choice}")
                )
        row(two[0]["update_mode"], spread(one), spread(two), f"{rate(two) / rate(one):.2f}x")


def process(options: argparse.Namespace) -> None:
    """Seconds for a whole process with default settings, evaluation and start-up included."""
    header("Workload", "Steps", "SB3", "Empty cache", "Warm cache", "No compiler")
    # Each is just long enough for `auto` to compile, which is the worst case; and one is short.
    for name, steps in (("S1", 100_000), ("S1", 330_000), ("S2", 440_000), ("S3", 49_152)):
        if options.only and name not in options.only:
            continue
        run = *WORKLOADS[name].overrides(), f"total_steps={steps}"
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
            results = [peer("sb3", name, 1, steps)]
            results += [ours(*run, TORCHINDUCTOR_CACHE_DIR=cache) for _ in range(2)]
            results += [ours(*run, TORCHINDUCTOR_CACHE_DIR=other, CXX="no-compiler")]
        row(name, f"{steps:,}", *(f"{result['process_seconds']:.1f}" for result in results))


def memory(options: argparse.Namespace) -> None:
    """Peak memory of PPO on Pong, over a run and one ten times as long."""
    header("Steps", "Peak MB")
    for steps in (2_048, 20_480):
        result = ours("loss=ppo", "env=atari", "epochs=2", f"total_steps={steps}", *UNEVALUATED)
        row(f"{steps:,}", f"{result['peak_mb']:.0f}")


def latency(options: argparse.Namespace) -> None:
    """Microseconds to act on one CartPole observation, from Python."""
    header("SB3 `predict`", "`compute_actions`", "Ratio")
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        overrides = ["loss=ppo", "total_steps=1", *UNEVALUATED, f"hydra.run.dir={run}"]
        policy = torchpolicy.load(torchpolicy.train(overrides))
    torch.set_num_threads(1)
    obs, times = np.zeros((1, 4), np.float32), []
    for _ in range(options.repeats):
        mine = microseconds_per_call(lambda: policy.compute_actions(obs))
        times.append((peer("predict")["microseconds"], mine))
    theirs, mine = np.median(times, axis=0)
    row(f"{theirs:.0f}", f"{mine:.0f}", f"{theirs / mine:.1f}x")


def returns(options: argparse.Namespace) -> None:
    """The final policy's deterministic return on 100 episodes, for seeds 0, 1, 2 and so on."""
    header("Overrides", "Mean (each seed)")
    for seeds, overrides in chosen(LEARNING, options.only).values():
        if "memory" in overrides or "pixels" in overrides:
            install("popgym", "minigrid")
        run = *overrides.split(), "eval.every=0", "eval.episodes=100", "threads=1"
        seeded = [(*run, f"seed={seed}") for seed in range(seeds)]
        results = side_by_side(lambda each: ours(*each), seeded, 2 if "a3c" in overrides else 1)
        row(f"`{overrides}`", over_seeds([result["eval_return_mean"] for result in results]))


if __name__ == "__main__":
    every = speed, scaling, sweep, engines, process, memory, latency, returns
    every += cloning_speed, cloning_returns, fine_tuning, dyna_speed, dyna_curves
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *LEARNING], help="these rows")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in arguments.parts or parts:
        print(f"\n{parts[part].__doc__}")
        parts[part](arguments)
