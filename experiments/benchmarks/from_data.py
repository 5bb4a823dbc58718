"""Learning from logs alone and from an expert that can be asked, and the loading of tables."""

import argparse
import json
import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

from launch import best_threads, chosen, evaluated, measured, ours, peer, side_by_side
from learning import RUNS
from tables import header, over_seeds, rate, row, spread
from workloads import random_return

LOGGED = {"plant": "worlds:Plant-v0", "hopper": "Hopper-v5", "halfcheetah": "HalfCheetah-v5"}
OFFLINE = {
    f"logs-{body}-{kind}": (body, kind)
    for body in LOGGED
    for kind in ("mediocre", "mixed", "narrow")
}
LEARNERS = {"bc": "loss=bc", "iql": "loss=iql", "dyna": "loss=dyna total_steps=0"}
ASKED = {"ask-hopper": "Hopper-v5", "ask-walker": "Walker2d-v5"}
FIRST_SEED, FIRST_ASKING_SEED = 5, 15  # past those tuned on
_D3RLPY_IQL = "model.hidden=[256,256] model.critic_hidden=[256,256] model.critic_layer_norm=false"


def _logs(body: str, kind: str) -> Path:
    if not (file := RUNS / f"logs/{body}/{kind}.npz").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        measured([sys.executable, "logs.py", LOGGED[body], file.parent])
    return file


def _scored(run: Path, seed: int, *overrides: str) -> dict:
    shutil.rmtree(run, ignore_errors=True)
    result = ours(*overrides, f"seed={seed}", "eval.episodes=0", "threads=1", keep=run)
    return result | {"return": evaluated(run, 20, seed)}


def from_logs(name: str, learner: str, seed: int) -> dict:
    body, kind = OFFLINE[name]
    task = f"data.source={_logs(body, kind)}", f"env.id={LOGGED[body]}"
    return _scored(RUNS / name / f"{learner}{seed}", seed, *LEARNERS[learner].split(), *task)


def offline(options: argparse.Namespace) -> None:
    """IQL and offline DYNA beside a clone. In the ratios, random actions score 0."""
    header("Logs", "Logged", "Clone", "IQL", "Ratio", "DYNA", "Ratio", "DYNA imagines")
    for name, (body, kind) in chosen(OFFLINE, options.only).items():
        _logs(body, kind)
        jobs = list(product([name], LEARNERS, range(FIRST_SEED, FIRST_SEED + options.repeats)))
        done = list(zip(jobs, side_by_side(lambda job: from_logs(*job), jobs), strict=True))
        runs = {learner: [x for job, x in done if job[1] == learner] for learner in LEARNERS}
        clone, *others = ([x["return"] for x in each] for each in runs.values())
        floor, cells = random_return(LOGGED[body]), [over_seeds(clone)]
        for returns in others:
            cells += over_seeds(returns), f"{(mean(returns) - floor) / (mean(clone) - floor):.2f}"
        imagined = over_seeds([x["imagined_return"] for x in runs["dyna"]])
        row(name, f"{runs['dyna'][0]['logged_return']:.4g}", *cells, imagined)


def iql_speed(options: argparse.Namespace) -> None:
    """S11: samples a second beside d3rlpy, at its sizes; and with our defaults."""
    file = _logs("hopper", "mediocre")
    threads = best_threads(lambda count: peer("d3rlpy", "iql", file, count, 200))
    common, sizes = ("loss=iql", f"data.source={file}", "epochs=2"), _D3RLPY_IQL.split()
    sides: list[list[dict]] = [[], [], [], []]
    for _ in range(options.repeats):
        sides[0].append(peer("d3rlpy", "iql", file, threads, 600))
        sides[1].append(ours(*common, *sizes))
        sides[2].append(ours(*common, *sizes, "compile=true"))
        sides[3].append(ours(*common, "compile=true"))
    header("d3rlpy", "Traced", "Compiled", "Our sizes, compiled", "Peak MB of each")
    ratios = (f"{spread(each)}: {rate(each) / rate(sides[0]):.1f}x" for each in sides[1:])
    row(spread(sides[0]), *ratios, ", ".join(f"{each[-1]['peak_mb']:.0f}" for each in sides))


def expert_of(name: str) -> Path:
    """A run of SAC, with 10,000 of its steps in demonstrations.npz."""
    if not (run := RUNS / "logs" / name).joinpath("demonstrations.npz").exists():
        shutil.rmtree(run, ignore_errors=True)
        ours("loss=sac", f"env.id={ASKED[name]}", "seed=1000", "eval.every=0", keep=run)
        measured([sys.executable, "logs.py", ASKED[name], run, "10000"])
    return run


def asking(name: str, seed: int) -> dict:
    """Each plays the same episodes."""
    expert, folder = expert_of(name), RUNS / name
    shown = "loss=bc", f"data.source={expert}/demonstrations.npz", f"env.id={ASKED[name]}"
    clone = _scored(folder / f"bc{seed}", seed, *shown)
    own = _scored(folder / f"dagger{seed}", seed, "loss=dagger", f"data.expert={expert}")
    return own | {"bc": clone["return"], "expert_return": evaluated(expert, 20, seed)}


def dagger(options: argparse.Namespace) -> None:
    """DAgger with 10,000 labels, beside a clone of 10,000 of the expert's own steps."""
    header("Env", "Expert", "Clone", "DAgger", "Of the expert", "Seconds")
    for name, env_id in chosen(ASKED, options.only).items():
        expert_of(name)
        seeds = range(FIRST_ASKING_SEED, FIRST_ASKING_SEED + 5)
        runs = side_by_side(lambda seed, name=name: asking(name, seed), seeds)
        expert, clone, own = ([x[key] for x in runs] for key in ("expert_return", "bc", "return"))
        seconds = mean(x["process_seconds"] for x in runs)
        cells = over_seeds(clone), over_seeds(own), f"{mean(own) / mean(expert):.3f}"
        row(env_id, f"{mean(expert):.0f}", *cells, f"{seconds:.0f}")


def table_loading(options: argparse.Namespace) -> None:
    """The time and memory to read a table of 8 observations, 2 actions, a reward and an episode."""
    header("File", "Rows", "File MB", "Seconds", "Arrays, MB", "Growth in peak memory, MB")
    for name, rows in product(("log.csv", "commas.csv", "log.parquet"), (10**6, 10**7)):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "table_loading.py", file := Path(folder, name)]
            measured([*command, str(rows)])
            seconds, *sizes = json.loads(measured(command)[0])
            row(name, f"{rows:,}", file.stat().st_size // 2**20, f"{seconds:.1f}", *sizes)
