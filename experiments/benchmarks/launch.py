"""Starts each side as a process of its own, and measures that process."""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tables import rate

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CORES = os.cpu_count() or 1
PIP = ["-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
UNEVALUATED = "eval.every=0", "eval.episodes=1"
QUICK_PPO = "loss=ppo rollout_length=128 minibatch_size=128 optimizer.lr=5e-4 loss.max_kl=null "
QUICK_PPO += "model.init_log_std=0 forgetting.observations=0 forgetting.returns=0"


def chosen(table: dict, only: list[str] | None) -> dict:
    return {name: item for name, item in table.items() if not only or name in only}


def measured(command: list, **environment: str) -> tuple[str, dict]:
    """Its last line of output, its wall time, and the peak memory of its largest process."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.time()
        process = subprocess.Popen(
            command, cwd=HERE, env=os.environ | environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - began
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"{command} failed:\n{text}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    used = {"began": began, "process_seconds": seconds, "peak_mb": kilobytes / 1024}
    return text.splitlines()[-1], used


def ours(*overrides: str, keep: Path | None = None, **environment: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        run = keep or scratch
        command = [sys.executable, "-m", "torchpolicy", "train", f"hydra.run.dir={run}"]
        _, usage = measured([*command, *overrides], **environment)
        return json.loads(Path(run, "result.json").read_text()) | usage


def evaluated(run: Path, episodes: int, seed: int) -> float:
    command = [sys.executable, "-m", "torchpolicy", "evaluate", run]
    return float(measured([*command, f"--episodes={episodes}", f"--seed={seed}"])[0].split()[2])


def peer(name: str, *arguments: object, **environment: str) -> dict:
    """Runs peer_NAME.py. The name's first word is that of its environment."""
    command = [python_with(name.partition("_")[0]), f"peer_{name}.py", *map(str, arguments)]
    last, usage = measured(command, **environment)
    return json.loads(last) | usage


def best_threads(trial: Callable[[int], dict]) -> int:
    """Of one and all, the count with which a peer's short `trial` is faster."""
    return max({1, min(CORES, 8)}, key=lambda count: rate([trial(count)]))


@cache
def python_with(peer: str) -> Path:
    """Each peer lives in an environment of its own, with the same torch if it has one."""
    folder = ROOT / f".venv-{peer}"
    if not folder.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    python = folder / "bin/python"
    subprocess.run([python, *PIP, "--requirement", HERE / f"requirements-{peer}.txt"], check=True)
    return python


def side_by_side(function: Callable, items: Iterable, cores_each: int = 1) -> list:
    with ThreadPoolExecutor(max(1, CORES // cores_each)) as pool:
        return list(pool.map(function, items))


def install(*packages: str) -> None:
    subprocess.run([sys.executable, *PIP, *packages], check=True)
