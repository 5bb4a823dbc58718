"""Names a sweep's jobs by what varies."""

import re
from functools import partial
from typing import Any

from omegaconf import OmegaConf

LONGEST_NAME = 150


def as_typed(overrides: Any) -> list[str]:
    """Reading Hydra's list in the usual way would put the value in place of `${oc.env:NAME}`."""
    is_hydras = OmegaConf.is_config(overrides)
    return [str(x) for x in (OmegaConf.to_container(overrides) if is_hydras else overrides) or ()]


def name_jobs_by(keys: list[str]) -> None:
    """Launchers send resolvers along with each job, so this reaches other processes too."""
    OmegaConf.register_new_resolver("job_name", partial(job_name, keys), replace=True)


def job_name(keys: list[str], number: int, overrides: list[str]) -> str:
    """Such as `3_loss-ppo_seed-1`: nothing in it needs quoting, for a shell or for Hydra."""
    values = {
        key.lstrip("+"): value for key, _, value in (x.partition("=") for x in as_typed(overrides))
    }
    name = "_".join([str(number), *(f"{key}-{_short(values[key])}" for key in keys)])
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:LONGEST_NAME].rstrip("-")


def _short(value: str) -> str:
    if re.fullmatch(r"-?\d+\.\d{7,}(e-?\d+)?", value):  # as a sweeper draws them
        return f"{float(value):.3g}"
    return value.strip("[]{}'\"")[-40:]
