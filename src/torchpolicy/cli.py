"""The `torchpolicy` command."""

import argparse
import os
import sys
from pathlib import Path

from torchpolicy.errors import Interrupted, UserError
from torchpolicy.processes.children import collect_garbage_rarely


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if os.getcwd() not in sys.path:  # users' envs, models and losses live where they work
        sys.path.append(os.getcwd())
    collect_garbage_rarely()
    try:
        _dispatch(arguments)
    except UserError as error:
        error.exit()
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    # The imports wait until the arguments are known to be good: torch takes a second or two.
    if arguments[:1] == ["train"]:  # Hydra has a parser of its own
        from torchpolicy.training.launch import train_from_command_line

        return train_from_command_line(arguments[1:])
    parser = _parser()
    known, rest = parser.parse_known_args(arguments)
    options = vars(known)
    if "overrides" in options:  # those that follow a flag
        options["overrides"] += [each for each in rest if not each.startswith("-")]
        rest = [each for each in rest if each.startswith("-")]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options["command"] == "report":  # which needs no torch
        from torchpolicy.reports.report import report

        return report(options["folder"], options["output"])
    from torchpolicy import commands

    getattr(commands, options.pop("command"))(**options)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchpolicy")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="train an agent; `train --help` lists the overrides")
    evaluate = commands.add_parser("evaluate", help="print a run's returns, and film it")
    export = commands.add_parser("export", help="write a run's policy as ONNX or torch.export")
    record = commands.add_parser("record", help="write a run's episodes as a Minari dataset")
    for command in (evaluate, export, record):
        command.add_argument("run", type=_path, help="a run directory or a checkpoint file")
        command.add_argument(
            "--checkpoint", choices=["latest", "best"], help="default: latest; for bc, best"
        )
        command.add_argument("--trust", action="store_true", help="run any code that it names")
    evaluate.add_argument("--episodes", type=int, help="default: the run's eval.episodes")
    for command in (evaluate, record):
        command.add_argument(
            "overrides", nargs="*", help="of the env: env.id=ID, +env.kwargs.NAME=VALUE, ..."
        )
        command.add_argument("--seed", type=int, help="default: the run's seed")
        command.add_argument(
            "--env", help="a Gymnasium id, as it is registered; default: the run's env"
        )
    record.add_argument("--dataset", required=True, help="a new Minari id, like hopper/expert-v0")
    record.add_argument("--episodes", type=int, default=25)
    record.add_argument("--explore", action="store_true", help="sample the actions")
    evaluate.add_argument("--video", type=_path, help="a .mp4 or .gif file")
    evaluate.add_argument("--video-episodes", type=int, default=1, help="how many to film")
    export.add_argument("--output", type=_path, required=True, help="a .onnx or .pt2 file")
    report = commands.add_parser("report", help="rank the runs of a sweep, and plot them")
    report.add_argument("folder", type=_path, help="a sweep's folder, or any that holds runs")
    report.add_argument("--output", type=_path, help="a folder; default: FOLDER/report")
    return parser
