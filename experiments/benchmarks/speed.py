"""The time and memory that training takes. The sides take turns, so that they share any noise."""

import argparse
import sys
import tempfile

from launch import CORES, UNEVALUATED, best_threads, chosen, measured, ours, peer
from tables import header, rate, row, spread
from workloads import GPU_WORKLOADS, TENSOR_WORKLOADS, WORKLOADS

# For each row: PPO's overrides, and the backends that can run them.
CLASSIC, OTHERS = ("sync", "tensor", "envpool"), ("sync", "async", "envpool")
BACKENDS = {
    "cartpole-8": ("env.num_envs=8 total_steps=80000", CLASSIC),
    "acrobot-64": (
        "env.id=Acrobot-v1 env.num_envs=64 minibatch_size=1024 total_steps=130000",
        CLASSIC,
    ),
    "halfcheetah-8": ("env.id=HalfCheetah-v5 env.num_envs=8 total_steps=20000", OTHERS),
    "ant-32": ("env.id=Ant-v5 env.num_envs=32 minibatch_size=1024 total_steps=16000", OTHERS),
    "pong-8": ("env=atari epochs=1 total_steps=4000", OTHERS),
}
DIVISIBLE = "wide", "odd-acrobot", "odd-swimmer"  # their envs take most of the time


def _against(theirs: list[dict], *mine: list[dict]) -> list[str]:
    return [f"{spread(x)}: {rate(x) / rate(theirs):.1f}x" if x else "" for x in mine]


def _peaks(*sides: list[dict]) -> str:
    """Of each side's last run, which finds its compiled code in the cache."""
    return ", ".join(f"{results[-1]['peak_mb']:.0f}" for results in sides if results)


def speed(options: argparse.Namespace) -> None:
    """Steady-state steps a second, in Gymnasium envs."""
    header("Workload", "SB3", "Traced", "Compiled", "On every core", "Peak MB of each", "SBX")
    for name, work in chosen(WORKLOADS, options.only).items():
        timed = *work.overrides(), *UNEVALUATED, f"total_steps={work.steps}"
        trial = work.steps // 20
        threads = best_threads(lambda count, x=name, n=trial: peer("sb3", "sb3", x, count, n))
        sb3, short, long, divided = [], [], [], []
        workers = min(CORES, 8, work.num_envs)
        for _ in range(options.repeats):
            sb3.append(peer("sb3", "sb3", name, threads, work.steps // 4))
            short.append(ours(*timed))
            if work.model != "cnn":  # what `auto` does for a long run
                long.append(ours(*timed, "compile=true", "workers=1"))
            if name in DIVISIBLE and workers > 1:
                divided.append(ours(*timed, "compile=true", f"workers={workers}"))
        sbx = [peer("sb3", "sbx", name, 1, work.steps // 4)] if name in ("S2", "S3") else []
        cells = spread(sb3), *_against(sb3, short, long, divided), _peaks(sb3, short, long)
        row(name, *cells, f"{rate(sbx):,.0f}" if sbx else "")


def tensor(options: argparse.Namespace) -> None:
    """Steady-state steps a second in a tensor env, beside all-JAX training."""
    header("Workload", "All-JAX", "Traced", "Compiled", "On every core", "Peak MB of each")
    for name, work in chosen(TENSOR_WORKLOADS, options.only).items():
        timed = *work.overrides("tensor"), *UNEVALUATED, "device=cpu", f"total_steps={work.steps}"
        jax, short, long, divided = [], [], [], []
        for _ in range(options.repeats):
            jax.append(peer("jax", name, work.steps, JAX_PLATFORMS="cpu"))
            with tempfile.TemporaryDirectory() as cache:
                short.append(ours(*timed, TORCHINDUCTOR_CACHE_DIR=cache, CXX="no-compiler"))
            long.append(ours(*timed, "compile=true", "workers=1"))
            divided.append(ours(*timed, "compile=true", f"workers={min(CORES, 8)}"))  # as JAX is
        row(name, spread(jax), *_against(jax, short, long, divided), _peaks(jax, short, long))


def gpu(options: argparse.Namespace) -> None:
    """The same on a GPU. Install jax[cuda12] or jax[cuda13] into .venv-jax first."""
    if measured([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])[0] == "0":
        print("Not measured: torch finds no GPU.")
        return
    header("Workload", "All-JAX", "CUDA graphs")
    for name, work in chosen(GPU_WORKLOADS, options.only).items():
        timed = *work.overrides("tensor"), *UNEVALUATED, "device=cuda", f"total_steps={work.steps}"
        jax, mine = [], []
        for _ in range(options.repeats):
            jax.append(peer("jax", name, work.steps, JAX_PLATFORMS="cuda"))
            mine.append(ours(*timed))
        row(name, spread(jax), *_against(jax, mine))


def backends(options: argparse.Namespace) -> None:
    """Steady-state steps a second of PPO through each backend."""
    columns = "sync", "async", "tensor", "envpool"
    header("Overrides", *columns)
    for overrides, names in chosen(BACKENDS, options.only).values():
        results = {name: [] for name in names}
        for name in names * options.repeats:
            run = "loss=ppo", *overrides.split(), f"env.backend={name}"
            results[name].append(ours(*run, "workers=1", "eval.episodes=0", "eval.every=0"))
        row(f"`{overrides}`", *(spread(results[x]) if x in results else "" for x in columns))


def process(options: argparse.Namespace) -> None:
    """Seconds (peak MB) for a whole process with default settings, evaluation included."""
    header("Workload", "Steps", "SB3", "Empty cache", "Warm cache", "No compiler")
    # Each is just long enough for `auto` to compile, which is the worst case; and one is short.
    for name, steps in (("S1", 100_000), ("S1", 330_000), ("S2", 440_000), ("S3", 49_152)):
        if options.only and name not in options.only:
            continue
        run = *WORKLOADS[name].overrides(), f"total_steps={steps}"
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
            results = [peer("sb3", "sb3", name, 1, steps)]
            results += [ours(*run, TORCHINDUCTOR_CACHE_DIR=cache) for _ in range(2)]
            results += [ours(*run, TORCHINDUCTOR_CACHE_DIR=other, CXX="no-compiler")]
        cells = (f"{each['process_seconds']:.1f} ({each['peak_mb']:.0f})" for each in results)
        row(name, f"{steps:,}", *cells)


def memory(options: argparse.Namespace) -> None:
    """Peak MB over a run, and over one ten times as long."""
    header("Overrides", "Steps", "Peak MB", "Ten times as long")
    pong = "loss=ppo env=atari rollout_length=128 epochs=1"
    # Pinned, or the longer run would have other defaults, and build its own code.
    a2c = "loss=a2c compile=true model.activation=tanh forgetting.returns=0"
    for overrides, steps in ((a2c, 100_000), (pong, 2_048)):
        run = *overrides.split(), *UNEVALUATED
        ours(*run, "total_steps=1")  # fills the compile cache
        peaks = (ours(*run, f"total_steps={n}")["peak_mb"] for n in (steps, 10 * steps))
        row(f"`{overrides}`", f"{steps:,}", *(f"{peak:.0f}" for peak in peaks))
