"""Starts each side as a process of its own, and measures that process."""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PIP = ["-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]


def measured(command: list, **environment: str) -> tuple[str, dict]:
    """Its last line of output, its wall time, and the peak memory of its largest process."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=HERE, env=os.environ | environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"{command} failed:\n{text}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return text.splitlines()[-1], {"process_seconds": seconds, "peak_mb": kilobytes / 1024}


def ours(*overrides: str, **environment: str) -> dict:
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "torchpolicy", "train", f"hydra.run.dir={run}"]
        _, usage = measured([*command, *overrides], **environment)
        return json.loads(Path(run, "result.json").read_text()) | usage


def peer(*arguments: object) -> dict:
    last, usage = measured([peer_python(), "peers.py", *map(str, arguments)])
    return json.loads(last) | usage


@cache
def peer_python() -> Path:
    """The peers live in an environment of their own, with the same torch."""
    folder = ROOT / ".venv-peers"
    if not folder.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    python = folder / "bin/python"
    subprocess.run([python, *PIP, "--requirement", HERE / "peer-requirements.txt"], check=True)
    return python


def install(*packages: str) -> None:
    subprocess.run([sys.executable, *PIP, *packages], check=True)
