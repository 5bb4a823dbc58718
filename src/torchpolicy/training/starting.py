"""What a run's config takes from the run that `init_from` names."""

from pathlib import Path
from typing import Any

from torchpolicy.config.composition import Job, key_of
from torchpolicy.config.schema import Config
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.training import transfer


def adapt_to_start(job: Job, start: dict[str, Any] | None, env_from_python: bool) -> Config:
    """RL from a clone fine-tunes it, by default with the clone's env and model."""
    values, typed = job.config.to_dict(), {key_of(override) for override in job.overrides}
    if start is None:
        _refuse_fine_tuning(typed)
        return parse(values | {"fine_tune": None})
    earlier = parse(start["config"])
    kept = ["normalize_images"]  # the weights were trained for these, and losses' defaults differ
    if earlier.model.target == job.config.model.target:
        kept += ["activation"]
    values["model"] |= {k: getattr(earlier.model, k) for k in kept if f"model.{k}" not in typed}
    names_model = any(key.partition(".")[0] in ("model", "experiment") for key in typed)
    adopts = transfer.adopts(job.config, earlier)
    if (start["has_critic"] and not adopts) or not job.config.traits.trains_critic:
        _refuse_fine_tuning(typed)
        follows = job.config.traits.values_actions or job.config.settings.data_expert is not None
        if adopts or (follows and not names_model):
            values["model"] = _starting_model(start, job, values["model"], typed, adopts)
        needs_one = not (job.config.traits.trains_critic or job.config.env.id or env_from_python)
        if follows and needs_one and earlier.env.id:
            values["env"] = _starting_env(earlier, job, typed)
        return parse(values | {"fine_tune": None})
    names_env = (
        bool(typed & {"env", "env.id", "experiment"}) and job.config.env.id != earlier.env.id
    )
    if not (env_from_python or names_env):
        if earlier.env.id is None:
            raise UserError("the policy of init_from names no env.\nAdd env.id=ID.")
        values["env"] = _starting_env(earlier, job, typed)
    if not names_model or adopts:
        values["model"] = _starting_model(start, job, values["model"], typed, adopts)
    if settings := values["fine_tune"]:
        if settings["critic_steps"] is None:
            settings["critic_steps"] = min(job.config.total_steps // 10, 10_000)
        job.config.algorithm.fine_tune(values, typed)
    job.config.algorithm.go_on_from(values, job.nulls, earlier)
    return parse(values)


def _refuse_fine_tuning(typed: set[str]) -> None:
    if keys := sorted(key for key in typed if key.startswith("fine_tune.")):
        raise UserError(
            f"{keys[0]} has no effect unless init_from is a clone or an offline run. Remove it."
        )


def _starting_env(start: Config, job: Job, typed: set[str]) -> dict[str, Any]:
    origin = Origin.of_run(Path(str(job.config.init_from)), job.trusts)
    origin.check_env(start.env, given=job.config.env)
    values = job.config.env.filled_from(start.env.model_dump(by_alias=True))
    if "env.action_masks" not in typed:
        values["action_masks"] = start.env.action_masks
    return values


def _starting_model(
    start: dict[str, Any], job: Job, own: dict[str, Any], typed: set[str], adopts: bool
) -> dict[str, Any]:
    """That of `init_from`; or if the run `adopts` its actor alone, its `own` in that shape."""
    origin = Origin.of_run(Path(str(job.config.init_from)), job.trusts)
    # This checks the code that it names, and refuses a config that its weights do not fit.
    config = TorchPolicy.from_state(start, origin=origin).config
    if adopts:
        shared = [key for key in transfer.OF_AN_ACTOR if f"model.{key}" not in typed]
        return own | {key: getattr(config.model, key) for key in shared}
    model = config.to_dict()["model"]
    return {key: x for key, x in model.items() if key != "sequence_length"}  # a run's own
