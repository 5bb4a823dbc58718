"""Returns over seeds, and the curves that lead to them."""

import argparse
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from launch import CORES, ROOT, UNEVALUATED, chosen, evaluated, install, ours
from tables import header, over_seeds, row

from torchpolicy.reports.curves import draw

RUNS = ROOT / "outputs/benchmarks"
THRIFTY = "loss=sac replay.updates_per_step"  # SAC at its most sample-efficient
# For each row: how many seeds, and the overrides.
LEARNING = {
    "a3c-cartpole": (10, "loss=a3c env.id=CartPole-v1 total_steps=250000"),
    "a2c-cartpole": (10, "loss=a2c env.id=CartPole-v1 total_steps=250000"),
    "a3c-acrobot": (5, "loss=a3c env.id=Acrobot-v1 total_steps=250000"),
    "a2c-acrobot": (5, "loss=a2c env.id=Acrobot-v1 total_steps=250000"),
    "a3c-pendulum": (5, "loss=a3c env.id=Pendulum-v1 total_steps=500000"),
    "a2c-pendulum": (5, "loss=a2c env.id=Pendulum-v1 total_steps=500000"),
    "a3c-lander": (5, "loss=a3c env.id=LunarLander-v3 total_steps=1e6"),
    "a2c-lander": (5, "loss=a2c env.id=LunarLander-v3 total_steps=1e6"),
    "tuned-a3c-pendulum": (5, "experiment=a3c_pendulum"),
    "a3c-hopper": (3, "experiment=a3c_hopper"),
    "ppo-cartpole": (5, "loss=ppo env.id=CartPole-v1 total_steps=50000"),
    "ppo-acrobot": (5, "loss=ppo env.id=Acrobot-v1 total_steps=100000"),
    "ppo-pendulum": (5, "loss=ppo env.id=Pendulum-v1 total_steps=100000"),
    "tuned-pendulum": (5, "experiment=ppo_pendulum"),
    "ppo-lander": (5, "loss=ppo env.id=LunarLander-v3 total_steps=1e6"),
    "ppo-hopper": (3, "loss=ppo env.id=Hopper-v5 total_steps=1e6"),
    "ppo-halfcheetah": (5, "loss=ppo env.id=HalfCheetah-v5 total_steps=1e6"),
    "ppo-walker": (3, "loss=ppo env.id=Walker2d-v5 total_steps=1e6"),
    "tuned-hopper": (3, "experiment=ppo_hopper"),
    "tuned-halfcheetah": (3, "experiment=ppo_halfcheetah"),
    "tuned-walker": (3, "experiment=ppo_walker"),
    "tuned-dyna-hopper": (3, "experiment=dyna_hopper"),
    "dyna-cliff": (5, "loss=dyna env.id=CliffWalking-v1 total_steps=2000"),
    "dyna-lake": (5, "loss=dyna env.id=FrozenLake-v1 total_steps=10000"),
    "dyna-taxi": (5, "loss=dyna env.id=Taxi-v4 total_steps=15000"),
    "dyna-pendulum": (5, "loss=dyna env.id=Pendulum-v1 total_steps=1000"),
    "dyna-cartpole": (5, "loss=dyna env.id=CartPole-v1 total_steps=1000"),
    "dyna-acrobot": (5, "loss=dyna env.id=Acrobot-v1 total_steps=1000"),
    "dyna-inverted": (5, "loss=dyna env.id=InvertedPendulum-v5 total_steps=1000"),
    "dyna-halfcheetah": (5, "loss=dyna env.id=HalfCheetah-v5 total_steps=20000"),
    "dyna-hopper": (5, "loss=dyna env.id=Hopper-v5 total_steps=30000"),
    "dyna-walker": (5, "loss=dyna env.id=Walker2d-v5 total_steps=50000"),
    "thrifty-pendulum": (5, f"{THRIFTY}=16 env.id=Pendulum-v1 total_steps=1000"),
    "thrifty-inverted": (5, f"{THRIFTY}=16 env.id=InvertedPendulum-v5 total_steps=1000"),
    "thrifty-halfcheetah": (2, f"{THRIFTY}=5 env.id=HalfCheetah-v5 total_steps=20000"),
    "thrifty-hopper": (2, f"{THRIFTY}=4 env.id=Hopper-v5 total_steps=30000"),
    "thrifty-walker": (2, f"{THRIFTY}=2 env.id=Walker2d-v5 total_steps=50000"),
    "sac-hopper": (5, "loss=sac env.id=Hopper-v5 total_steps=100000"),
    "sac-walker": (5, "loss=sac env.id=Walker2d-v5 total_steps=100000"),
    "sac-halfcheetah": (5, "loss=sac env.id=HalfCheetah-v5 total_steps=100000"),
    "sac-ant": (5, "loss=sac env.id=Ant-v5 total_steps=100000"),
    "sac-pendulum": (5, "loss=sac env.id=Pendulum-v1 total_steps=5000"),
    "sac-lander": (5, "loss=sac env.id=LunarLanderContinuous-v3 total_steps=100000"),
    "short-hopper": (3, "loss=sac env.id=Hopper-v5 total_steps=30000"),
    "twice-hopper": (1, "loss=sac env.id=Hopper-v5 replay.updates_per_step=2"),
    "twice-walker": (1, "loss=sac env.id=Walker2d-v5 replay.updates_per_step=2"),
    "twice-halfcheetah": (1, "loss=sac env.id=HalfCheetah-v5 replay.updates_per_step=2"),
    "twice-ant": (1, "loss=sac env.id=Ant-v5 replay.updates_per_step=2"),
    "dqn-cartpole": (5, "loss=dqn env.id=CartPole-v1 total_steps=50000"),
    "dqn-acrobot": (5, "loss=dqn env.id=Acrobot-v1 total_steps=50000"),
    "dqn-mountaincar": (5, "loss=dqn env.id=MountainCar-v0 total_steps=100000"),
    "dqn-lander": (5, "loss=dqn env.id=LunarLander-v3 total_steps=200000"),
    "dqn-bits": (5, "loss=dqn env.id=workloads:Bits-v0 total_steps=100000"),
    "dqn-minatar": (2, "loss=dqn env.id=workloads:Breakout-v0 total_steps=100000"),
    "sac-maze": (3, "loss=sac env.id=workloads:Maze-v0 total_steps=30000"),
    "taxi": (3, "loss=ppo env.id=Taxi-v4 total_steps=300000"),
    "memory": (3, "experiment=ppo_memory"),
    "no-memory": (3, "experiment=ppo_memory model=mlp"),
    "pixels": (3, "experiment=ppo_pixels"),
}
# Past those tuned on.
FIRST_SEEDS = {"dyna-pendulum": 5, "dyna-acrobot": 5, "thrifty-pendulum": 5, "a2c-pendulum": 10}
# For each figure: its rows.
CURVES = {
    "Hopper-v5": ["tuned-dyna-hopper", "tuned-hopper", "ppo-hopper", "a3c-hopper"],
    "HalfCheetah-v5": ["tuned-halfcheetah", "ppo-halfcheetah"],
    "Walker2d-v5": ["tuned-walker", "ppo-walker"],
}
LONG_EPISODES = "hopper", "halfcheetah", "walker", "inverted", "ant"
CHANCY = "-lake", "-taxi"


def _train(name: str, seed: int) -> dict:
    run = RUNS / name / str(seed)
    shutil.rmtree(run, ignore_errors=True)
    overrides = LEARNING[name][1].split()
    along_the_way = UNEVALUATED
    if any(name in names for names in CURVES.values()):
        along_the_way = "eval.every=null", "eval.episodes=5"
    elif f"thrifty-{name.partition('-')[2]}" in LEARNING and name.startswith(("dyna", "thrifty")):
        along_the_way = (
            f"eval.every={int(overrides[-1].partition('=')[2]) // 10}",
            "eval.episodes=3",
        )
    result = ours(*overrides, *along_the_way, "threads=1", f"seed={seed}", keep=run)
    episodes = 20 if name.endswith(LONG_EPISODES) else 1000 if name.endswith(CHANCY) else 100
    return result | {"return": evaluated(run, episodes, seed)}


def first_command(options: argparse.Namespace) -> None:
    """How often plain `make train` solves CartPole. Its workers' order differs in each run."""
    scores = [ours()["eval_return_mean"] for _ in range(100)]
    header("Runs", "At least 475", "Lowest")
    row(len(scores), sum(score >= 475 for score in scores), min(scores))


def returns(options: argparse.Namespace) -> None:
    """The final policy's deterministic return, for seeds 0, 1, 2 and so on."""
    header("Overrides", "Mean (each seed)", "Minutes a run")
    rows = chosen(LEARNING, options.only)
    if rows.keys() & {"memory", "no-memory", "pixels"}:
        install("popgym", "minigrid")
    if rows.keys() & {"dqn-minatar", "sac-maze"}:
        install("minatar", "gymnasium-robotics")
    # A3C's two workers take two cores.
    for cores_each in (1, 2):
        group = [name for name in rows if ("a3c" in name) == (cores_each == 2)]
        with ThreadPoolExecutor(max(1, CORES // cores_each)) as pool:
            jobs = {
                x: [pool.submit(_train, x, FIRST_SEEDS.get(x, 0) + n) for n in range(rows[x][0])]
                for x in group
            }
            for name, seeds in jobs.items():
                results = [seed.result() for seed in seeds]
                minutes = mean(result["process_seconds"] for result in results) / 60
                finals = over_seeds([result["return"] for result in results])
                row(f"`{rows[name][1]}`", finals, f"{minutes:.1f}")


def finished(name: str) -> list[Path]:
    return sorted(result.parent for result in (RUNS / name).glob("*/result.json"))


def curves(options: argparse.Namespace) -> None:
    """Draws curves-ENV.png in outputs/benchmarks, from the runs that `returns` left there."""
    for env, names in CURVES.items():
        groups = {LEARNING[name][1]: finished(name) for name in names}
        if all(groups.values()):
            with_dyna = any("dyna" in name for name in names)
            draw(groups, file := RUNS / f"curves-{env}.png", env, log_steps=with_dyna)
            print(file)
        else:
            print(f"{env} needs `returns --only {' '.join(names)}` first.")
