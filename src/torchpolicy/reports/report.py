"""Ranks the groups of each env, and writes the table, the CSV files and the curves."""

import csv
import io
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.files import write_atomically
from torchpolicy.reports import statistics
from torchpolicy.reports.curves import draw
from torchpolicy.runs.listing import Run, find_runs, group

RETURN, LOSS = "eval_return_mean", "validation_loss"  # the second for clones that have no env
_RESULTS = (RETURN, LOSS, "eval_episodes_cut", "env_steps", "wall_seconds")
Row = dict[str, Any]


def report(folder: Path, output: Path | None) -> None:
    runs = find_runs(folder := folder.expanduser())
    output = output or folder / "report"
    # Returns of different envs cannot be ranked together.
    contests: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in (run for run in runs if run.status == "finished"):
        if metric := next((key for key in (RETURN, LOSS) if _is_number(run.result.get(key))), None):
            contests[run.env, metric].append(run)
        else:
            run.status, run.reason = "unscored", "it finished without an evaluation"

    labels: dict[Path, str] = {}
    summary, files = [], [output / "summary.csv", output / "runs.csv"]
    for index, ((env, metric), finished) in enumerate(contests.items()):
        # Runs that did not finish are grouped too, so that each row can say how many it lacks.
        others = [run for run in runs if run.env == env and run.status != "finished"]
        groups = group(finished + others)
        labels |= {run.path: label for label, each in groups.items() for run in each}
        rows = _ranked(groups, env, metric)
        _print_table(rows, f"{env}: {'final evaluation return' if metric == RETURN else metric}")
        summary += rows
        suffix = f"-{index + 1}-{re.sub(r'[^A-Za-z0-9]+', '-', env)[-40:]}"
        files.append(output / (f"curves{suffix}.png" if len(contests) > 1 else "curves.png"))
        names = [row["group"] for row in rows]
        paths = {
            _printable(k): [x.path for x in groups[k] if x.status == "finished"] for k in names
        }
        draw(paths, files[-1], _printable(env))

    if left_out := [run for run in runs if run.status != "finished"]:
        print(f"Left out: {len(left_out)} of {len(runs)} runs")
        for run in left_out:
            print(_printable(f"  {run.status:11} {run.path}  {run.reason}".rstrip()))
        print()
    if not summary:
        raise UserError("no run has finished with a score.\nResume them, or see each train.log.")
    _write_csv(files[0], summary)
    _write_csv(files[1], [_run_row(run, labels.get(run.path)) for run in runs])
    print(f"Wrote {', '.join(file.name for file in files)} in {output}")


def _ranked(groups: dict[str, list[Run]], env: str, metric: str) -> list[Row]:
    rows = []
    for label, runs in groups.items():
        by_seed = defaultdict(list)  # a seed that was run again is no new evidence
        for run in (run for run in runs if run.status == "finished"):
            by_seed[run.config.get("seed")].append(run.result[metric])
        scores = np.sort([np.mean(each) for each in by_seed.values()])
        if not len(scores):
            continue
        low, high = statistics.interval(scores, statistics.interquartile_mean).tolist()
        rows.append(
            {
                "env": env,
                "metric": metric,
                "group": label,
                "seeds": len(scores),
                "left_out": sum(run.status != "finished" for run in runs),
                "cut": sum(bool(run.result.get("eval_episodes_cut")) for run in runs),
                "mean": statistics.mean(scores).item(),
                "iqm": statistics.interquartile_mean(scores).item(),
                "ci_low": low if len(scores) > 1 else None,
                "ci_high": high if len(scores) > 1 else None,
            }
        )
    rows.sort(key=lambda row: (row["iqm"], row["mean"]), reverse=metric == RETURN)
    return [{"rank": rank} | row for rank, row in enumerate(rows, 1)]


def _print_table(rows: list[Row], title: str) -> None:
    table = [["rank", "seeds", "mean", "IQM", "95% interval", "group"]]
    for row in rows:
        count = str(row["seeds"])
        if row["left_out"]:
            count += f" of {row['seeds'] + row['left_out']}"
        span = "-" if row["ci_low"] is None else f"{row['ci_low']:.5g} to {row['ci_high']:.5g}"
        scores = f"{row['mean']:.5g}", f"{row['iqm']:.5g}", span
        table.append([str(row["rank"]), count, *scores, row["group"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(_printable(title))
    for *numbers, label in table:
        print(*map(str.rjust, numbers, widths), _printable(label), sep="  ")
    for row in (row for row in rows if row["cut"]):
        print(f"Rank {row['rank']}: evaluation episodes were cut in {row['cut']} of its runs.")
    print()


def _run_row(run: Run, label: str | None) -> Row:
    about = {"path": str(run.path), "env": run.env, "group": label}
    about |= {"seed": run.config.get("seed"), "status": run.status, "reason": run.reason}
    return about | {key: run.result.get(key) for key in _RESULTS}


def _write_csv(file: Path, rows: list[Row]) -> None:
    def cell(value: Any) -> Any:  # a spreadsheet would run text that starts like a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value

    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *([cell(x) for x in row.values()] for row in rows)])
    write_atomically(file, text.getvalue().encode(errors="backslashreplace"))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
