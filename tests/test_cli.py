import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from commands import TORCHPOLICY, command, start
from helpers import ROOT, result_of, wait_until

import torchpolicy
from torchpolicy import UserError

SHORT = "total_steps=200", "eval.episodes=1", "eval.every=0"


@pytest.mark.parametrize(
    ("override", "fix"), [("los=ppo", "Did you mean loss?"), ("env.id=Cartpole-v1", "CartPole-v1")]
)
def test_a_mistake_gets_a_short_error_and_leaves_nothing(tmp_path, override, fix):
    code, output = command("train", override, cwd=tmp_path)
    assert code == 1
    assert output.startswith("error: ")
    assert fix in output
    assert len(output.splitlines()) == 2
    assert not list(tmp_path.glob("outputs/*/*"))


def test_a_missing_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UserError, match=r"pip install '\.\[atari\]'"):
        train("env=atari")


@pytest.mark.parametrize(
    ("number", "to_group", "overrides"),
    [
        (signal.SIGINT, True, ["loss=a3c"]),
        (signal.SIGTERM, True, ["loss=a3c", "workers=1"]),
        (signal.SIGTERM, True, ["loss=ppo", "env.backend=async", "env.num_envs=2"]),
        (signal.SIGKILL, False, ["loss=a3c", "workers=1"]),
    ],
)
def test_a_signal_leaves_a_checkpoint_and_no_process(tmp_path, number, to_group, overrides):
    endless = "total_steps=1e9", "compile=false", "log_every=500", "hydra.run.dir=run"
    program = TORCHPOLICY if number == signal.SIGINT else None  # one is no fork
    process = start("train", *endless, *overrides, cwd=tmp_path, program=program)
    run = tmp_path / "run"
    try:
        wait_until(lambda: sum(file.stat().st_size for file in run.glob("events*")) > 500)
        children = psutil.Process(process.pid).children(recursive=True)
        with pytest.raises(UserError, match="another process is writing"):
            torchpolicy.train([f"resume={run}"])
        (os.killpg if to_group else os.kill)(process.pid, number)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    psutil.wait_procs(children, timeout=3)
    assert all(not child.is_running() or child.status() == "zombie" for child in children)
    counted = torchpolicy.load(run).network.normalizers["obs"].count
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "Stopped and saved" in output
        assert "Traceback" not in output
        assert result_of(run)["status"] == "interrupted"
        assert counted > 0


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_works_when_installed_outside_the_checkout(tmp_path, source):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", [sys.executable, "-m", "pip", "-q"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__"))
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, copy], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        git = "git init -q && git add . && git -c user.name=a -c user.email=a@a commit -qm a"
        subprocess.run(git, shell=True, cwd=copy, check=True)
        requirement = f"git+file://{copy}"
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)
    shutil.rmtree(copy)
    assert (site / "torchpolicy/conf/config.yaml").is_file()
    arguments = "train", "experiment=ppo_pendulum", *SHORT, "compile=false", "hydra.run.dir=run"
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(
        [site / "bin/torchpolicy", *arguments], cwd=tmp_path, env=environment, check=True
    )
    assert result_of(tmp_path / "run")["status"] == "finished"
    assert str(site) in (tmp_path / "run/.hydra/hydra.yaml").read_text()
