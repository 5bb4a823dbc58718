"""A3C (Mnih et al. 2016), as the loop sees it."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from torchpolicy.algorithms.a3c.local_engine import LocalEngine
from torchpolicy.algorithms.a3c.ray_engine import RayEngine
from torchpolicy.algorithms.base import Setup
from torchpolicy.algorithms.policy_gradient import PolicyGradient
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Traits, Workload
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.experience.rollout import RolloutSettings
from torchpolicy.fastpath import Mode
from torchpolicy.runs.metrics import means


class A3C(PolicyGradient):
    class Settings(RolloutSettings):
        workers: PositiveInt = Field(1, le=256)

        may_change: ClassVar[tuple[str, ...]] = (*RolloutSettings.may_change, "workers")

        def workload(self, config: Config) -> Workload:
            work = super().workload(config)
            return work._replace(updates=work.updates / self.workers, processes=self.workers)

    traits = Traits(has_workers=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._engine = (RayEngine if self.config.engine == "ray" else LocalEngine)(self)

    @property
    def mode(self) -> Mode:
        return self._engine.mode

    def advance(self) -> None:
        self._engine.advance()

    def statistics(self) -> dict[str, float]:
        reports, self._engine.reports = self._engine.reports, []
        return means(reports)

    def results(self) -> dict[str, Any]:
        return super().results() | self._engine.results()

    def set_env_attr(self, name: str, value: Any) -> None:
        if self._trial_env is not None:  # so that a mistake is refused now, and is never saved
            self._trial_env.set_attr(name, value)
        super().set_env_attr(name, value)  # for workers that are started later
        self._engine.attr_changes.append((name, value))

    @cached_property
    def _trial_env(self) -> BatchedEnv | None:
        source, count = self.setup.source, self.config.env.num_envs
        assert source is not None
        try:
            return source.open_fastest(count if source.fast_backend(count) else 1, lambda row: 0)
        except Exception:  # it may allow only the workers' instances
            return None

    def paused(self) -> AbstractContextManager[None]:
        return self._engine.paused()

    def finish(self) -> None:
        self._engine.finish()

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        self._engine.close()
        return super().recover(error, in_advance)

    def load_state(self, state: dict[str, Any]) -> str | None:
        super().load_state(state)
        return "A3C's workers never run in the same order twice, and start new episodes"

    def close(self) -> None:
        self._engine.close()
        if env := vars(self).get("_trial_env"):
            env.close()
