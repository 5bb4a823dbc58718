"""The closing lines of a run: how it went, where it is, and what to type next."""

import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Any

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config.composition import quote
from torchpolicy.config.targets import is_in_session


def summary(path: Path, algorithm: Algorithm, result: dict[str, Any], is_rising: bool) -> str:
    config, traits, stopped = algorithm.config, algorithm.traits, result["status"] == "interrupted"
    unit, count = traits.unit, result["env_steps" if traits.unit == "steps" else traits.unit]
    rate = result[f"{unit}_per_second"]
    lines = [
        f"\n{'Stopped and saved' if stopped else 'Finished'} after {count:,} {unit} in "
        f"{result['wall_seconds']:.1f} s ({rate:,.0f} {unit}/s in training)."
    ]
    if result["eval_return_mean"] is not None:
        best = "" if algorithm.validates else f" (best {result['best_eval_return']:.2f})"
        mean, std = result["eval_return_mean"], result["eval_return_std"]
        where = " on the held-out env" if "held_out_env" in result else ""
        lines.append(f"Evaluation return{where}: {mean:.2f} +- {std:.2f}{best}")
    if result["eval_env_steps"]:
        lines.append(f"Evaluation took {result['eval_env_steps']:,} steps of its own.")
    if reason := result["stopped_by"]:
        lines.append(f"It was ended early by {reason}.")
    elif is_rising and not stopped:
        lines.append("The return was still rising at the end, so a longer run may do better.")
    if result["eval_episodes_cut"]:
        lines.append(
            f"{result['eval_episodes_cut']} of its {result['eval_episodes']} episodes were cut "
            "before their end. Give the env a time limit, or set eval.max_steps."
        )
    lines += algorithm.summary(result)

    where, value, program = shlex.quote(str(path)), quote(str(path)), _command("torchpolicy")
    trainer = program
    if result["ranks"] > 1:
        ranks = f"--standalone --nproc-per-node={result['ranks']}"
        trainer = f"{_command('torchrun')} {ranks} -m torchpolicy"
    lines += [f"Run: {path}", "", "Next:", f"  {_command('tensorboard')} --logdir {where}"]
    has_env = config.env.id is not None and not config.eval.env.from_python
    resume = f"  {trainer} train {shlex.quote(f'resume={value}')}"
    if not any(is_in_session(each.target) for each in (config.model, config.loss)):
        if stopped and (has_env or not traits.needs_env):
            lines.append(resume)
        elif not traits.trains_critic and (has_env or traits.needs_outcomes):
            more = f"loss={traits.goes_on_with} {shlex.quote(f'init_from={value}')}"
            lines.append(f"  {program} train {more}{'' if has_env else ' env.id=ID'}")
        elif has_env and config.settings.length == "total_steps" and not result["stopped_by"]:
            lines.append(f"{resume} total_steps={2 * count}")
    if is_in_session(config.model.target):  # which the commands could not import
        load = f"torchpolicy.load({str(path)!r}, model=...)"
        return "\n".join([*lines, f"  {load}.export_model('policy.onnx')"])
    if has_env:
        lines.append(f"  {program} evaluate {where}")
    return "\n".join([*lines, f"  {program} export {where} --output policy.onnx"])


def _command(name: str) -> str:
    """With its folder, if this Python's copy is not the one on the PATH, as under `make train`."""
    own = Path(sysconfig.get_path("scripts"), name)
    return name if shutil.which(name) == str(own) or not own.exists() else shlex.quote(str(own))
