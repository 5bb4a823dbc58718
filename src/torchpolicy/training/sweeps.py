"""Safe defaults for Hydra's launchers and sweepers."""

import os
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from torchpolicy.config.job_names import as_typed, name_jobs_by
from torchpolicy.errors import UserError
from torchpolicy.processes import ray_session, sweep_signals
from torchpolicy.processes.machine import torchrun_size

searches: list[Path] = []  # the folders of the Optuna sweeps that this process has started


class SweepSetup(Callback):
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with read_write(config.hydra.run):  # before Hydra makes a folder named ~
            if config.hydra.run.dir.startswith("~"):
                config.hydra.run.dir = os.path.expanduser(config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            self._set_up(config)
        except UserError as error:
            error.exit()  # Hydra would turn any other exception into a warning, and go on

    def _set_up(self, config: DictConfig) -> None:
        settings = config.hydra
        if torchrun_size() > 1:
            raise UserError("a sweep cannot run under torchrun.\nStart torchrun once for each run.")
        listed = [f"{key}={value}" for key, value in (settings.sweeper.params or {}).items()]
        parsed = OverridesParser.create().parse_overrides(
            [*listed, *as_typed(settings.overrides.task)]
        )
        varies = {each.key_or_group: each.is_sweep_override() for each in parsed}
        name_jobs_by([key for key, swept in varies.items() if swept])

        typed = {each.partition("=")[0] for each in settings.overrides.hydra}
        if "optuna" in settings.sweeper._target_:
            if config.eval.episodes == 0:
                raise UserError("Optuna maximises the evaluation return. Remove eval.episodes=0.")
            searches.append(Path(settings.sweep.dir))
            # One diverging trial should not end a search.
            for key, value in {"direction": "maximize", "max_failure_rate": 1.0}.items():
                if f"hydra.sweeper.{key}" not in typed:
                    with read_write(settings.sweeper), open_dict(settings.sweeper):
                        settings.sweeper[key] = value
        launcher = settings.launcher
        if launcher._target_.endswith("LocalLauncher"):  # submitit's starts every job at once
            os.environ.setdefault("OMP_NUM_THREADS", str(launcher.cpus_per_task or 1))
        if launcher._target_.endswith(".RayLauncher"):
            options: Any = OmegaConf.to_container(launcher.ray.init, resolve=True)
            ray_session.stay_connected(**options)
        if launcher._target_.endswith("JoblibLauncher"):
            sweep_signals.wait_for_jobs_when_stopped(Path(settings.sweep.dir))
