"""Runs the examples in the docs as a user would: from a folder of their own."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from commands import command
from helpers import ROOT, scalars

import torchpolicy

EXTENDING = "".join(
    (ROOT / f"docs/{x}.md").read_text() for x in ("extending", "tensor-envs", "callbacks")
)
COMMANDS = re.findall(r"^torchpolicy (train .*)", EXTENDING, re.MULTILINE)
LOGGED = {"my_env": "episode/arrived", "calm": "loss/calm", "my_hooks": "model/largest_weight"}
LOGGED["my_curriculum"] = "curriculum/gravity"


@pytest.mark.parametrize("line", COMMANDS)
def test_each_extension_trains_from_the_users_folder(tmp_path, monkeypatch, line):
    for name, code in re.findall(r"```\w+\n# (my_\S+)\n(.*?)```", EXTENDING, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    short = "total_steps=1000", "eval.every=0", "eval.episodes=1", "hydra.run.dir=run"
    code, output = command(*shlex.split(line), *short, cwd=tmp_path)
    assert code == 0, output
    logged = scalars(tmp_path / "run")
    assert all(tag in logged for word, tag in LOGGED.items() if word in line)
    monkeypatch.syspath_prepend(tmp_path)
    policy = torchpolicy.load(tmp_path / "run")
    actions, _, extra = policy.compute_actions(
        policy.observation_space.sample()[None], explore=True
    )
    assert policy.action_space.contains(actions[0])
    assert np.isfinite(extra["logp"]).all()
    assert ("probabilities" in extra) == ("my_hooks" in line)
    assert policy.is_recurrent() == ("Remembering" in line)


def test_dynas_own_functions_train(tmp_path, monkeypatch, train):
    page = (ROOT / "docs/dyna.md").read_text()
    (tmp_path / "my_task.py").write_text(re.search(r"# my_task.py\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    overrides = re.search(r"^torchpolicy train (.*)", page, re.MULTILINE)[1].split()
    run = train(*overrides, "compile=false", "dynamics.updates=1", "imagination.iterations=1")
    predicted = torchpolicy.load_dynamics(run).predict([[0, 0, 0.1, 0]], [0])
    assert predicted.reward == pytest.approx(-(predicted.next_obs[:, 2] ** 2))


def test_the_readmes_python_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script = code + "print(action in (0, 1), policy.compute_actions(obs[None])[2]['value'][0] > 20)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.endswith("True True\n")
