"""No setting is dropped, and no mistake gets a traceback."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml
from commands import command
from helpers import ROOT, files_up_to, make_batch, make_policy, result_of, same, weights
from hydra.core.global_hydra import GlobalHydra
from torch import Tensor

import torchpolicy
from torchpolicy import UserError, cli
from torchpolicy.config.flat import flatten
from torchpolicy.reports.report import report

SHORT = "total_steps=200", "eval.episodes=1", "eval.every=0"


def arguments_of(monkeypatch, signature, *overrides):
    seen = {}
    scope = {"seen": seen, "Tensor": Tensor}
    exec(
        f"def loss(o, b, *, {signature}):\n seen.update(locals())\n return o.value.mean(), {{}}",
        scope,
    )
    monkeypatch.setattr("toys.mine", scope["loss"], raising=False)
    policy = make_policy("loss._target_=toys.mine", *overrides)
    policy.learn_on_batch(make_batch(policy, 4), timestep=5)
    return seen


@pytest.mark.parametrize(
    ("signature", "override", "expected"),
    [
        ("gamma=0.9", "loss.gamma=0.5", torch.tensor(0.5)),
        ("gamma", "loss.gamma=[[0,0],[10,1]]", torch.tensor(0.5)),
        ("gamma: float = 0.9", "loss.gamma=0.5", 0.5),
        ("x: int", "+loss.x=3", 3),
        ("x: 'int | None' = None", "+loss.x=3", 3),
        ("x: 'int', y: 'Missing' = 0", "+loss.x=3", 3),
        ("x: float | None", "+loss.x=[[0,0],[10,1]]", torch.tensor(0.5)),
        ("x=1", "+loss.x=3", 3),
        ("x", "+loss.x=3", torch.tensor(3.0)),
        ("x: Tensor", "+loss.x=3", torch.tensor(3.0)),
        ("x: list[float]", "+loss.x=[1,2.5]", [1.0, 2.5]),
        ("x: list", "+loss.x=[[1,2],[0,1]]", [[1, 2], [0, 1]]),
        ("x=(1, 2)", "+loss.x=[3,4]", (3, 4)),
        ("x", "+loss.x=[3,4]", [3, 4]),
        ("x: float", "+loss.x=[[0,0],[10,1]]", torch.tensor(0.5)),
    ],
)
def test_a_loss_gets_what_its_signature_says(monkeypatch, signature, override, expected):
    actual = arguments_of(monkeypatch, signature, override)[signature.split(":")[0].split("=")[0]]
    assert actual == expected and type(actual) is type(expected)


def test_a_value_that_does_not_fit_the_signature_is_refused(monkeypatch):
    with pytest.raises(UserError, match=r"loss\.x=2\.5 is not possible: .*integer"):
        arguments_of(monkeypatch, "x: int", "+loss.x=2.5")


def test_a_module_that_the_model_does_not_own_is_refused(train, monkeypatch):
    head = torch.nn.Linear(2, 1)
    monkeypatch.setattr("toys.mine", lambda o, _: (head(o.logits).mean(), {}), raising=False)
    with pytest.raises(UserError, match="an attribute of your model"):
        train("loss=a2c", "loss._target_=toys.mine")
    head.requires_grad_(False)
    assert result_of(train("loss=a2c", "loss._target_=toys.mine"))["status"] == "finished"


def test_masked_logits_are_safe_to_square_and_still_impossible(monkeypatch):
    def loss(output, batch):
        return output.logits.square().mean(), {"p": output.logits.softmax(-1)[:, 0].max()}

    monkeypatch.setattr("toys.mine", loss, raising=False)
    policy = make_policy("loss._target_=toys.mine", masked=True)
    batch = make_batch(policy, 4) | {"action_mask": [[0, 1, 1]] * 4, "actions": [1] * 4}
    statistics = policy.learn_on_batch(batch)
    assert np.isfinite(statistics["loss/total"]) and statistics["p"] == 0


@pytest.fixture
def fails(tmp_path, monkeypatch):
    """The command line's error, which must be short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchpolicy"])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def fails(*arguments):
        with pytest.raises(SystemExit) as caught:
            cli.main(list(map(str, arguments)))
        GlobalHydra.instance().clear()
        message = caught.value.code
        assert message.startswith("error: ") and len(message.splitlines()) <= 3
        return message

    return fails


HEADER, BODY = "# @package _global_\n", "defaults:\n  - override /loss: ppo\nseed: 3\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"\ufeff{HEADER}{BODY}".encode(), "no BOM"),
        (f"---\n{HEADER}{BODY}".encode(), "above any `---`"),
        (BODY.encode(), "`# @package _global_`"),
        (f"{HEADER}{BODY}".encode("utf-16"), "UTF-8"),
        (f"{HEADER}eval:\n\tevery: 1\n".encode(), "line 3 of"),
        (f"{HEADER}seed: 1\nseed: 2\n".encode(), "duplicate key seed"),
    ],
    ids=["bom", "dashes", "no header", "utf-16", "tab", "repeated key"],
)
def test_an_experiment_file_that_hydra_would_misread_is_named(fails, tmp_path, content, cause):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_bytes(content)
    message = fails("train", "--config-dir", "conf", "experiment=mine")
    assert cause in message and "mine.yaml" in message
    with pytest.raises(UserError, match=r"mine\.yaml"):
        torchpolicy.train(["experiment=mine"], config_dir="conf")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model=null", "model=null is not possible"),
        ("~loss", "needs a loss"),
        ("~model", "needs a model"),
        ("optimizer.lr=1e39", "optimizer.lr=1e+39 is not possible"),
        ("loss.value_coeff=1e39", "too large for float32"),
        ("+env.kwargs.max_episode_steps=0", "max_episode_steps=0 is not possible"),
        ("loss=dqn data.share=0.2", "data.share has no effect without data.source"),
        ("experiment=ppo_hopper planner=ppo", "planner has no effect with loss=ppo"),
        ("hydra.run.dir=file", "file: it is no folder"),
        ("hydra.run.dir=file/run", "Not a directory"),
        ("hydra.run.dir=nowhere", "nowhere: it is no folder"),
        ("-m seed=0,1 hydra.sweep.dir=file", "it is no folder"),
        ("hydra.run.dir=/proc/run", "cannot write to /proc/run"),
        ("hydra.run.dir=link env.id=Nothing-v0", "not a registered env"),
    ],
)
def test_a_mistake_gets_a_short_error(fails, tmp_path, overrides, cause):
    (tmp_path / "file").touch(), (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder"), (tmp_path / "nowhere").symlink_to("missing")
    assert cause in fails("train", *overrides.split())


def test_a_full_disk_gets_a_short_error_and_leaves_nothing(fails, train, tmp_path):
    run = train("loss=a2c")
    for arguments in ("export --output=a.pt2", "export --output=a.onnx", "record --dataset=a-v0"):
        name, option = arguments.split()
        with files_up_to(10_000):
            message = fails(name, run, option)
        assert "free space" in message
    assert not [*tmp_path.glob("*a.*"), *(tmp_path / "datasets").iterdir()]


def test_too_few_file_descriptors_get_a_short_error(train):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 25, limits[1]))
    try:
        with pytest.raises(UserError, match=r"(?s)Too many open files.*ulimit"):
            train("loss=a2c", "env.backend=async", "env.num_envs=64", "env.processes=64")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_tilde_is_the_home_folder(tmp_path):
    arguments = "train", "loss=a2c", *SHORT, "hydra.run.dir='~/r'"
    code, output = command(*arguments, cwd=tmp_path, HOME=str(tmp_path / "home"))
    assert code == 0, output
    assert (tmp_path / "home/r/result.json").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    "config", ["1: 2020-01-01\nb: [2020-01-01]", "env: {id: [1]}\n2: 2020-01-01"]
)
def test_a_foreign_run_is_left_out_of_a_report(train, tmp_path, capsys, config):
    train("loss=a2c")
    (tmp_path / "other/.hydra").mkdir(parents=True), (tmp_path / "other/train.log").touch()
    (tmp_path / "other/.hydra/config.yaml").write_text(config)
    (tmp_path / "other/.hydra/overrides.yaml").write_text("[]")
    report(tmp_path, None)
    assert "Left out: 1 of 2 runs" in capsys.readouterr().out


def test_help_lists_every_key(tmp_path):
    code, output = command("train", "--help", cwd=tmp_path)
    files = [yaml.safe_load(file.read_text()) for file in (ROOT / "conf").rglob("*.yaml")]
    keys = {key for each in files for key in flatten(each) if not key.startswith("hydra")}
    assert code == 0 and [x for x in keys if f"{x.rpartition('.')[2]}:" not in output] == []


def test_two_threads_both_train(train):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: train("loss=a2c"), range(2)))
    assert same(*map(weights, runs))
