import csv
import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from torchpolicy import UserError
from torchpolicy.reports import statistics
from torchpolicy.reports.report import report
from torchpolicy.runs.board import Board


def write_run(folder, score, status="finished", hidden=0, **typed):
    run = folder / str(len(list(folder.iterdir())))
    (run / ".hydra").mkdir(parents=True)
    config = {"env": {"id": "Toy-v0"}, "hidden": hidden} | typed
    (run / ".hydra/config.yaml").write_text(yaml.dump(config))
    (run / ".hydra/overrides.yaml").write_text(yaml.dump([f"{k}={x}" for k, x in typed.items()]))
    (run / "train.log").touch()
    if status:
        (run / "result.json").write_text(json.dumps({"status": status, "eval_return_mean": score}))
    board = Board(run, 0)
    for step in (10, 20):
        board.scalars(step, {"eval/return": score})
    board.close()
    return run


def table(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_groups_are_ranked_by_their_interquartile_mean(tmp_path, capsys):
    for seed, (lucky, steady) in enumerate(zip([0, 1, 3, 100], [4, 5, 5, 6], strict=True)):
        write_run(tmp_path, lucky, lr=0.1, seed=seed, loss="ppo")
        write_run(tmp_path, steady, lr=0.2, seed=seed, loss="ppo")
    write_run(tmp_path, 999, "interrupted", lr=0.2, seed=4, loss="ppo")
    write_run(tmp_path, 999, None, lr=0.3, seed=0, loss="ppo")
    (write_run(tmp_path, 999, lr=0.3, seed=1) / "result.json").write_text("{")
    report(tmp_path, None)
    rows = table(tmp_path / "report/summary.csv")
    columns = [[row[key] for key in ("group", "seeds", "left_out", "mean", "iqm")] for row in rows]
    assert columns == [["lr=0.2", "4", "1", "5.0", "5.0"], ["lr=0.1", "4", "0", "26.0", "2.0"]]
    assert 4 <= float(rows[0]["ci_low"]) < 5 < float(rows[0]["ci_high"]) <= 6
    statuses = [row["status"] for row in table(tmp_path / "report/runs.csv")]
    assert statuses == ["finished"] * 8 + ["interrupted", "unfinished", "unreadable"]
    assert "Left out: 3 of 11 runs" in capsys.readouterr().out
    assert (tmp_path / "report/curves.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_differ_are_never_pooled_and_their_text_stays_text(tmp_path, capsys):
    write_run(tmp_path, 1, hidden=1, **{"=cmd": "$\\nope$ \x1b[2J"})
    write_run(tmp_path, 2, hidden=2, **{"=cmd": "$\\nope$ \x1b[2J"})
    write_run(tmp_path, 3, hidden=2, **{"=cmd": "b"})
    report(tmp_path, tmp_path / "out")
    rows = table(tmp_path / "out/summary.csv")
    assert [row["group"][-8:] for row in rows] == ["'=cmd=b", "hidden=2", "hidden=1"]
    assert rows[0]["ci_low"] == ""  # one seed has no interval
    assert "\x1b" not in capsys.readouterr().out


def test_a_repeated_seed_counts_once_and_defaults_are_spelled_out(tmp_path):
    for score, name in ((1, "a"), (3, "b")):
        write_run(tmp_path, score, seed=0, name=name)
    changed = write_run(tmp_path, 1, seed=0, hidden=5)
    (changed / ".hydra/overrides.yaml").write_text("[hidden=5]")
    report(tmp_path, None)
    rows = [(x["group"], x["seeds"], x["mean"]) for x in table(tmp_path / "report/summary.csv")]
    assert rows == [("hidden=0", "1", "2.0"), ("hidden=5", "1", "1.0")]


def test_a_folder_with_nothing_to_rank_is_an_error(tmp_path):
    with pytest.raises(UserError, match="holds no runs"):
        report(tmp_path, None)
    write_run(tmp_path, 1, None)
    with pytest.raises(UserError, match="no run has finished"):
        report(tmp_path, None)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=12))
def test_the_interval_holds_the_estimate_and_lies_within_the_values(values):
    values = np.array(values)
    low, high = statistics.interval(values, statistics.interquartile_mean)
    ordered = [values.min(), low, statistics.interquartile_mean(values), high, values.max()]
    assert (np.diff(ordered) >= -1e-6).all()


def test_the_hparams_tab_gets_the_runs_overrides(train):
    run = train("loss=a2c", "model.hidden=[8]", "loss.gamma=0.5", "compile=false")
    content = EventAccumulator(str(run)).Reload().PluginTagToContent("hparams")
    assert metadata.EXPERIMENT_TAG not in content  # which would hide the columns of other runs
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["loss.gamma"].number_value == 0.5
    assert [start.hparams[key].string_value for key in ("loss", "model.hidden")] == ["a2c", "[8]"]
