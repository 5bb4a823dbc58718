"""The closing lines of a run: how it went, where it is, and what to type next."""

import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Any

from torchpolicy.config.composition import quote
from torchpolicy.config.schema import Config


def summary(path: Path, config: Config, result: dict[str, Any]) -> str:
    stopped, cloned = result["status"] == "interrupted", config.clones
    unit, count = ("samples", result["samples"]) if cloned else ("steps", result["env_steps"])
    rate = result[f"{unit}_per_second"]
    lines = [
        f"\n{'Stopped and saved' if stopped else 'Finished'} after {count:,} {unit} in "
        f"{result['wall_seconds']:.1f} s ({rate:,.0f} {unit}/s in training)."
    ]
    if result.get("validation_loss") is not None:
        lines.append(
            f"Best validation loss: {result['validation_loss']:.4g}, after epoch "
            f"{result['best_epoch']} of {result['epochs']}"
        )
    if result["eval_return_mean"] is not None:
        best = "" if cloned else f" (best {result['best_eval_return']:.2f})"
        mean, std = result["eval_return_mean"], result["eval_return_std"]
        lines.append(f"Evaluation return: {mean:.2f} +- {std:.2f}{best}")
    if result["eval_episodes_cut"]:
        lines.append(
            f"{result['eval_episodes_cut']} of its {result['eval_episodes']} episodes were cut "
            "before their end. Give the env a time limit, or set eval.max_steps."
        )

    if (released := result.get("released_at_step", count)) != count:
        lines.append(f"The policy is that of step {released:,}, the last to pass its trial.")
    if config.dynamics is not None:
        spent = (result[f"{kind}env_steps"] for kind in ("", "eval_", "resume_"))
        lines.append("Real steps: {:,} to learn, {:,} to evaluate, {:,} to resume".format(*spent))

    where, value, program = shlex.quote(str(path)), quote(str(path)), _command("torchpolicy")
    trainer = program
    if result["ranks"] > 1:
        ranks = f"--standalone --nproc-per-node={result['ranks']}"
        trainer = f"{_command('torchrun')} {ranks} -m torchpolicy"
    lines += [f"Run: {path}", "", "Next:", f"  {_command('tensorboard')} --logdir {where}"]
    has_env, resume = (
        config.env.id is not None,
        f"  {trainer} train {shlex.quote(f'resume={value}')}",
    )
    if stopped and (has_env or cloned):
        lines.append(resume)
    elif has_env and cloned:
        lines.append(f"  {program} train loss=ppo {shlex.quote(f'init_from={value}')}")
    elif has_env:
        lines.append(f"{resume} total_steps={2 * count}")
    lines += [f"  {program} evaluate {where}"] * has_env
    return "\n".join([*lines, f"  {program} export {where} --output policy.onnx"])


def _command(name: str) -> str:
    """With its folder, if this Python's copy is not the one on the PATH, as under `make train`."""
    own = Path(sysconfig.get_path("scripts"), name)
    return name if shutil.which(name) == str(own) or not own.exists() else shlex.quote(str(own))
