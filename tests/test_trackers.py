"""The real clients, read back from their local stores. They are imported only where nothing can
be reached: one test runs all the `check_` functions in such a process."""

import json
import os
import random
import shutil
import signal
import struct
import sys
import time
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from commands import command
from helpers import ROOT, result_of, same, scalars, weights

import torchpolicy
from torchpolicy.config.flat import flatten
from torchpolicy.errors import UserError
from torchpolicy.trackers import MLflow, WandB
from torchpolicy.training.callbacks import Callback

CLOSED_PORT = "http://127.0.0.1:9"
SHORT = "loss=a2c", "total_steps=400", "eval.every=200", "eval.episodes=1", "compile=false"
BOTH = pytest.mark.parametrize("client", ["wandb", "mlflow"])
ODD = {"odd/return (50%)": 1.0, "/odd//../path/": 2.0, "odd/nan": float("nan")}
ODD_IN_MLFLOW = {"odd/return (50%)": "odd/return _50__", "/odd//../path/": "_/odd/_/_/path/_"}


@pytest.mark.slow
def test_the_real_clients(tmp_path, monkeypatch):
    offline = ROOT / "tests/offline.py"
    if command("-c", "", program=[offline], cwd=tmp_path)[0]:
        pytest.skip("network namespaces are not available")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    local = {"HOME": str(tmp_path), "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    local |= {"WANDB_MODE": "offline", "WANDB_BASE_URL": CLOSED_PORT}
    # W&B's survey of the machine includes a cloud's metadata service.
    local |= {"WANDB__DISABLE_MACHINE_INFO": "true", "WANDB__DISABLE_STATS": "true"}
    local |= {"WANDB_ERROR_REPORTING": "false", "TOKEN": "a-secret-value"}
    options = "-o", "python_functions=check_", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"
    program = offline, "-m", "pytest"
    code, output = command(__file__, *options, program=program, cwd=tmp_path, **local)
    assert code == 0, output


@pytest.mark.parametrize("kind", [WandB, MLflow])
def test_a_missing_client_names_its_extra(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, kind.client, None)
    with pytest.raises(UserError, match=f"the '{kind.client}' extra"):
        kind()


def test_a_folder_of_wandb_runs_is_not_taken_for_the_client(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UserError, match="the 'wandb' extra"):
        WandB()


@pytest.mark.parametrize("timeout", [0, None, "soon", float("inf")])
def test_a_timeout_must_be_seconds(timeout):
    with pytest.raises(UserError, match=r"tracker\.timeout"):
        MLflow(timeout=timeout)


class Noisy(gym.Wrapper):
    """CartPole with rewards from Python's global generator."""

    def __init__(self, token=None):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + random.random(), *rest


class LogsOddValues(Callback):
    def on_log(self, run, metrics):
        run.log(ODD)


class Calls(Callback):
    def __init__(self, function):
        self.function = function

    def on_evaluation(self, run, metrics):
        self.function(run)


def train(path, *overrides, **arguments):
    return torchpolicy.train([*SHORT, f"hydra.run.dir={path}", *overrides], **arguments)


def wandb_records(file):
    """W&B has no reader of its files, which are LevelDB logs of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        length, kind = struct.unpack_from("<4xHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def read_wandb(path):
    def values(items):
        return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}

    found, ids = {"curves": defaultdict(list), "summary": {}}, set()
    for file in sorted(path.glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        for record in wandb_records(file):
            if record.HasField("run"):
                ids.add(record.run.run_id)
                found["config"] = flatten(values(record.run.config.update))
                found |= {"name": record.run.display_name, "project": record.run.project}
            elif record.HasField("history"):
                row = values(record.history.item)
                for tag in row.keys() - {"global_step", "_step", "_runtime", "_timestamp"}:
                    found["curves"][tag].append((row["global_step"], row[tag]))
            elif record.HasField("summary"):
                found["summary"] |= values(record.summary.update)
            elif record.HasField("exit"):
                statuses = {0: "finished", 255: "interrupted", 1: "failed"}
                found["status"] = statuses[record.exit.exit_code]
    (found["id"],) = ids
    return found


def read_mlflow(path):
    from mlflow import MlflowClient

    client = MlflowClient()
    projects = {each.experiment_id: each.name for each in client.search_experiments()}
    (run,) = client.search_runs(list(projects), f"tags.run_dir = '{path}'")
    curves, original = {}, {new: old for old, new in ODD_IN_MLFLOW.items()}
    for key in (key for key in run.data.metrics if not key.startswith("result/")):
        history = sorted(client.get_metric_history(run.info.run_id, key), key=lambda x: x.timestamp)
        curves[original.get(key, key)] = [(each.step, each.value) for each in history]
    changed = {k.removeprefix("resumed."): x for k, x in run.data.tags.items() if "resumed." in k}
    statuses = {"FINISHED": "finished", "KILLED": "interrupted", "FAILED": "failed"}
    return {
        "id": run.info.run_id,
        "name": run.info.run_name,
        "project": projects[run.info.experiment_id],
        "config": run.data.params | changed,
        "curves": curves,
        "summary": run.data.metrics | run.data.tags,
        "status": statuses[run.info.status],
    }


def read(client, path):
    return {"wandb": read_wandb, "mlflow": read_mlflow}[client](Path(path))


def assert_equal_to_tensorboard(found, path):
    expected = scalars(path)
    assert found["curves"].keys() == expected.keys() >= {"loss/total", "eval/return"}
    for tag, curve in expected.items():  # the later value, where a step was repeated
        tracked = sorted(dict(found["curves"][tag]).items())
        np.testing.assert_array_equal(np.float32(tracked), np.float32(list(dict(curve).items())))


def warnings_of(path):
    return [line for line in (path / "train.log").read_text().splitlines() if "tracker fa" in line]


@BOTH
def check_a_resumed_run_is_one_tracked_run_with_tensorboards_values(client, tmp_path):
    path = tmp_path / "run"
    interrupt = Calls(lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(path, f"tracker={client}", callbacks=[LogsOddValues(), interrupt])
    assert read(client, path)["status"] == "interrupted"
    torchpolicy.train([f"resume={path}", "total_steps=800"], callbacks=[LogsOddValues()])

    found, result = read(client, path), result_of(path)
    assert_equal_to_tensorboard(found, path)
    assert found["curves"].keys() >= ODD.keys() and not warnings_of(path)
    assert (found["name"], found["project"], found["status"]) == ("run", "torchpolicy", "finished")
    assert int(found["config"]["total_steps"]) == 800 and found["config"]["env.id"] == "CartPole-v1"
    for key in ("status", "env_steps", "eval_return_mean"):
        assert found["summary"][f"result/{key}"] == result[key]


@BOTH
def check_steps_that_are_repeated_after_a_hard_kill_are_kept(client, tmp_path):
    path, old = tmp_path / "run", tmp_path / "old"
    latest = path / "checkpoints/latest.safetensors"
    keep = Calls(lambda run: old.exists() or shutil.copy(latest, old))
    train(path, f"tracker={client}", callbacks=[keep])
    shutil.copy(old, latest)
    torchpolicy.train([f"resume={path}", "optimizer.lr=0.01"])
    found = read(client, path)
    assert_equal_to_tensorboard(found, path)
    assert len(found["curves"]["loss/total"]) > len(dict(found["curves"]["loss/total"]))


def check_seeded_runs_are_the_same_but_have_their_own_ids_and_leave_the_users_alone(tmp_path):
    import mlflow
    import wandb

    plain, both = train(tmp_path / "plain", env=Noisy), [WandB(project="x"), MLflow(experiment="x")]
    with wandb.init(dir=tmp_path) as users_wandb, mlflow.start_run() as users_mlflow:
        runs = [train(tmp_path / name, env=Noisy, callbacks=both) for name in "ab"]
        assert wandb.run is users_wandb and not dict(users_wandb.summary)
        assert mlflow.active_run() is users_mlflow
        assert not mlflow.get_run(users_mlflow.info.run_id).data.metrics
    for client in ("wandb", "mlflow"):
        first, second = (read(client, path) for path in runs)
        assert first["id"] != second["id"] and second["project"] == "x"
        assert_equal_to_tensorboard(second, runs[1])
    assert all(same(weights(plain), weights(path)) for path in runs)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


@BOTH
def check_a_failed_run_is_marked_and_no_secret_is_sent(client, tmp_path):
    gym.register(f"Noisy{client}-v0", Noisy)
    env = f"env.id=Noisy{client}-v0", "+env.kwargs.token=${oc.env:TOKEN}"
    with pytest.raises((ZeroDivisionError, UserError)):
        train(tmp_path, f"tracker={client}", *env, callbacks=[Calls(lambda run: 1 / 0)])
    found = read(client, tmp_path)
    assert found["status"] == "failed" and "oc.env" in found["config"]["env.kwargs.token"]
    for file in [Path("mlflow.db"), *tmp_path.glob("wandb/offline-*/*.wandb")]:
        assert os.environ["TOKEN"].encode() not in file.read_bytes()


def check_the_clients_variables_are_honoured(tmp_path, monkeypatch):
    import wandb

    wandb.teardown()  # it reads them once
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    path = train(tmp_path / "run", callbacks=[WandB(name="given"), MLflow(name="given")])
    wandb.teardown()
    for found in (read_wandb(tmp_path / "elsewhere"), read_mlflow(path)):
        assert (found["project"], found["name"]) == ("mine", "given")


@BOTH
def check_a_client_that_raises_gives_one_warning(client, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("cannot reach https://me:password@server")

    def break_client(run):
        monkeypatch.setattr("wandb.Run.log", refuse)
        monkeypatch.setattr("mlflow.MlflowClient.log_batch", refuse)

    path = train(tmp_path, f"tracker={client}", callbacks=[Calls(break_client)])
    (warning,) = warnings_of(path)
    assert "OSError: cannot reach https://server" in warning
    assert result_of(path)["status"] == "finished"


def check_a_tracker_that_cannot_start_gives_one_warning(tmp_path):
    assert len(warnings_of(train(tmp_path / "a", "tracker=wandb", "tracker.mode=onlin"))) == 1
    assert len(warnings_of(train(tmp_path / "b", callbacks=[MLflow("nonsense://x")]))) == 1


def check_a_server_that_is_down_is_not_waited_for(tmp_path):
    plain, began = train(tmp_path / "plain", env=Noisy), time.monotonic()
    path = train(tmp_path / "run", env=Noisy, callbacks=[MLflow(CLOSED_PORT, timeout=0.2)])
    assert time.monotonic() - began < 20  # MLflow itself retries for minutes
    (warning,) = warnings_of(path)
    assert "no answer in 0.2 s" in warning and same(weights(plain), weights(path))


def check_wandb_stays_offline_without_a_login(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb.setup().settings, "mode", "online")
    path = train(tmp_path, "tracker=wandb")
    assert "W&B has no login" in (path / "train.log").read_text()
    assert_equal_to_tensorboard(read_wandb(path), path)


def check_a_resume_of_a_deleted_mlflow_run_starts_a_new_one(tmp_path):
    from mlflow import MlflowClient

    path = train(tmp_path, "tracker=mlflow")
    MlflowClient().delete_run(old := read_mlflow(path)["id"])
    torchpolicy.train([f"resume={path}", "total_steps=600"])
    assert read_mlflow(path)["id"] != old and f"no run {old}" in (path / "train.log").read_text()
