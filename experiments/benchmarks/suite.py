"""Default settings on unlike envs, beside SB3's: the return, and the time to reach SB3's."""

import argparse
import math
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import mean, median

import numpy as np
from launch import chosen, evaluated, ours, peer, python_with, side_by_side
from tables import header, row
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import HELD_OUT, SUITE, TUNED_ON, random_return

from torchpolicy.reports.statistics import interquartile_mean

LONG_EPISODES = "hopper", "halfcheetah", "bipedal", "walker"
GOOD = 0.9  # of the way from random actions to SB3's final return


def _episodes(name: str) -> int:
    return 20 if name in LONG_EPISODES else 100


@cache  # A2C and A3C have the same peer
def of_sb3(loss: str, name: str, seed: int) -> dict:
    return peer("sb3_suite", loss, name, seed, _episodes(name))


def of_ours(loss: str, name: str, seed: int) -> dict:
    env_id, steps = SUITE[name]
    with tempfile.TemporaryDirectory() as folder:
        overrides = f"loss={loss}", f"env.id={env_id}", f"total_steps={steps}", f"seed={seed}"
        one_core = ["threads=1"] + ["workers=1"] * (loss != "a3c")
        result = ours(*overrides, *one_core, f"eval.every={steps // 10}", keep=Path(folder))
        points = EventAccumulator(folder).Reload().Scalars("eval/return")
        final = evaluated(Path(folder), _episodes(name), seed)
    return result | {"curve": [(each.wall_time, each.value) for each in points], "return": final}


def _seconds_to(level: float, results: list[dict]) -> float:
    """From the start of the process to the first evaluation at that level: the median seed."""
    return median(
        next((at - each["began"] for at, value in each["curve"] if value >= level), math.inf)
        for each in results
    )


def _compare(loss: str, options: argparse.Namespace) -> None:
    python_with("sb3")  # before several threads would install it
    seeds, their_loss = range(options.repeats), loss.replace("a3c", "a2c")
    header("Env", "Steps", "Random", "SB3", "Ours", "Each seed", "Ratio", "Seconds: SB3, ours")
    for title, half in (("Tuned on", TUNED_ON), ("Held out", HELD_OUT)):
        ratios = []
        for name in chosen(half, options.only):
            theirs = side_by_side(partial(of_sb3, their_loss, name), seeds)
            mine = side_by_side(partial(of_ours, loss, name), seeds, 1 + (loss == "a3c"))
            floor = random_return(SUITE[name][0], _episodes(name))
            sb3, own = (mean(each["return"] for each in side) for side in (theirs, mine))
            if sb3 > floor:
                ratios.append((own - floor) / (sb3 - floor))
                times = (_seconds_to(floor + GOOD * (sb3 - floor), x) for x in (theirs, mine))
                verdict = f"{ratios[-1]:.2f}", ", ".join(f"{each:.0f}" for each in times)
            else:  # then there is no ratio
                verdict = "", ""
            each_seed = ", ".join(_figure(each["return"]) for each in mine)
            returns = map(_figure, (floor, sb3, own))
            row(SUITE[name][0], f"{SUITE[name][1]:,}", *returns, each_seed, *verdict)
        if ratios:
            middle = interquartile_mean(np.array(ratios))
            row(f"{title}: interquartile mean", *[""] * 5, f"{middle:.2f}", "")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ppo_defaults(options: argparse.Namespace) -> None:
    """PPO's defaults beside SB3's, on one core each."""
    _compare("ppo", options)


def a2c_defaults(options: argparse.Namespace) -> None:
    """A2C's defaults beside SB3's, on one core each."""
    _compare("a2c", options)


def a3c_defaults(options: argparse.Namespace) -> None:
    """A3C's defaults, on two cores, beside those of SB3's A2C on one."""
    _compare("a3c", options)
