"""DYNA from logs alone: fit a model, clone the behaviour, and improve on that where the data
allows. Its steps are iterations in the model."""

import logging
import math
from typing import Any, ClassVar

import numpy as np

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.dyna import trials
from torchpolicy.algorithms.dyna.behaviour import Behaviour, cloned
from torchpolicy.algorithms.dyna.dynamics import refuse_what_has_no_model
from torchpolicy.algorithms.dyna.logged_episodes import episodes_of
from torchpolicy.algorithms.dyna.on_policy import PpoPlanner
from torchpolicy.algorithms.dyna.real_steps import RealSteps
from torchpolicy.algorithms.dyna.settings import DynaSettings
from torchpolicy.algorithms.dyna.tabular import CountPlanner, tries_counts
from torchpolicy.algorithms.gate import Gate
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Traits, Workload
from torchpolicy.data.dataset import Dataset
from torchpolicy.runs.stateful import Attributes, Stateful
from torchpolicy.spaces.leaves import Spaces, Tensors, as_tensors

log = logging.getLogger(__name__)
TRIAL_EPISODES, TRIALS = 64, 10
CRITIC_SHARE = 0.1  # of the iterations, in which the critic learns alone
MOST_CHECKED = 4096
SURE = 2  # standard errors by which a policy must beat the clone
# Of its imagined steps, or the model cannot judge it. One wrong step may end an episode.
MOST_NOVEL, MOST_NOVEL_WITH_ENDINGS = 0.5, 0.2


class OfflineSettings(DynaSettings):
    may_change: ClassVar[tuple[str, ...]] = "imagination", "epochs", "minibatch_size", "data.source"
    fixed: ClassVar[tuple[str, ...]] = *DynaSettings.fixed, "total_steps"
    length: ClassVar[str] = "imagination.iterations"

    def workload(self, config: Config) -> Workload:
        work = super().workload(config)
        return work._replace(updates=config.total_steps * self.updates_per_rollout(config))


class OfflineDyna(Algorithm):
    Settings = OfflineSettings
    # Its critic is pessimistic, so a run of another loss fine-tunes it as it does a clone.
    traits = Traits(
        needs_env=False,
        unit="iterations",
        trains_critic=False,
        needs_outcomes=True,
        goes_on_with="dyna",
    )
    settings: OfflineSettings
    gate: Gate

    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        return {"total_steps": max(config.settings.imagination.iterations, 1)}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy = self.policy
        refuse_what_has_no_model(policy)
        self._replay = replay = RealSteps(self, at_once=0).replay
        self.gate = Gate(policy)
        self._behaviour = Behaviour(policy.network, policy.modes.users_model)
        counts = CountPlanner(self, replay, TRIAL_EPISODES) if tries_counts(setup) else None
        self._planner: CountPlanner | PpoPlanner
        if counts is not None and counts.suffices(replay.size):
            self._planner = counts
        else:
            self._planner = PpoPlanner(self, replay, TRIAL_EPISODES, self._behaviour)
            self._is_critics = policy.objective.critic_mask(self._planner.rollout.batch).bool()

        assert setup.dataset is not None
        is_ordered = (replay.columns["previous"] >= 0).mean() >= 0.25
        self._episodes = episodes_of(setup.dataset, bool(is_ordered))
        logged = replay.columns["rewards"].sum(dtype=float) * len(setup.dataset) / replay.size
        logged /= self._episodes.number
        self._report = {"logged_return": logged} if self.settings.loss.predict_reward else {}
        self._clones_scores = np.zeros(0)

    def parts(self) -> dict[str, Stateful]:
        return {
            "replay": self._replay,
            **self._planner.parts(),
            "behaviour": self._behaviour,
            "position": Attributes(self, "_clones_scores", "_report"),
        }

    @property
    def busy(self) -> bool:
        return not len(self._clones_scores)

    @property
    def stopped_early(self) -> bool:
        return isinstance(self._planner, CountPlanner) and self.steps > 0

    def advance(self) -> None:
        planner, pessimism = self._planner, self.settings.imagination.pessimism
        if isinstance(planner, PpoPlanner) and planner.fitter.is_behind:
            return self._fit(planner)
        if self.busy:
            return self._clone()
        if isinstance(planner, CountPlanner):
            self.tally.add_each(planner.improve(pessimism, is_last=True))
        elif self.settings.imagination.iterations:
            flat = self.policy.updater.flat
            before = flat.clone()
            planner.improve(self.steps, pessimism=pessimism)
            if self.steps < int(CRITIC_SHARE * self.config.total_steps):
                flat.copy_(flat.where(self._is_critics, before))
        self.steps += 1
        total = self.config.total_steps
        if self.stopped_early or self.steps * TRIALS // total > (self.steps - 1) * TRIALS // total:
            self._try_the_policy()
        return None

    def _fit(self, planner: PpoPlanner) -> None:
        if not planner.fitter.learner.updates:
            log.info("Fitting a model to %s steps.", f"{self._replay.size:,}")
        statistics = planner.fit()
        if not planner.fitter.is_behind:
            self.tally.add_each(statistics)
        if "dynamics/multi_step_error" in statistics:
            self._report["multi_step_error"] = statistics["dynamics/multi_step_error"]

    def _unseen_rows(self) -> Tensors:
        rows = self._replay.where("held_out")
        rows = rows if len(rows) else np.arange(self._replay.size)
        return as_tensors(self._replay.rows(rows[:: len(rows) // MOST_CHECKED + 1]))

    def _clone(self) -> None:
        log.info("Cloning the logged behaviour.")
        network = self.policy.network
        self.policy.set_weights(cloned(self.setup))
        self.gate.release(0)
        self._behaviour.network.load_state_dict(network.state_dict())
        self._behaviour.calibrate(self._unseen_rows())
        for name, normalizer in network.normalizers.items():
            if name != "returns":  # imagined states must not move them, and the actions with them
                normalizer.count.mul_(1e6)
        logged = self._trial(samples=True).returns.mean()
        clone = self._trial()
        self._clones_scores = self._scores(clone)
        self.gate.bar = self._clones_scores.mean().item()
        self._report |= {
            "imagined_logged_return": logged.item(),
            "imagined_clone_return": clone.returns.mean().item(),
        } | _report_of(clone)

    def _trial(self, samples: bool = False) -> trials.Trial:
        _, time_limit, starts_anywhere = self._episodes
        planner = self._planner
        penalty = planner.penalty(0) if isinstance(planner, PpoPlanner) else math.inf
        return planner.trials.run(time_limit, penalty, samples, starts_anywhere)

    def _scores(self, trial: trials.Trial) -> np.ndarray:
        """The returns, less what the data cannot vouch for."""
        if isinstance(self._planner, CountPlanner):  # its model has charged for that
            return trial.returns
        cost = self.settings.imagination.pessimism * self._planner.reward_spread()
        return trial.returns - cost * trial.doubts

    def _try_the_policy(self) -> None:
        gate, trial = self.gate, self._trial()
        gains = (scores := self._scores(trial)) - self._clones_scores
        # A model that sells the logged behaviour short may do so to its clone too.
        imagined = self._report["imagined_logged_return"]
        shortfall = max(self._report.get("logged_return", imagined) - imagined, 0)
        is_sure = gains.mean() - shortfall > SURE * gains.std() / math.sqrt(len(gains))
        most = MOST_NOVEL_WITH_ENDINGS if len(self._replay.where("terminated")) else MOST_NOVEL
        if is_sure and trial.novel_share <= most and scores.mean() > (gate.bar or 0):
            gate.bar = scores.mean().item()
            gate.release(self.steps)
            self._report |= _report_of(trial)
        self.tally.add_each(
            {
                "dynamics/imagined_return": trial.returns.mean(),
                "dynamics/pessimistic_return": scores.mean(),
                "dynamics/novel_share": trial.novel_share,
            }
        )

    def results(self) -> dict[str, Any]:
        return super().results() | self._planner.results() | self._report

    def summary(self, result: dict[str, Any]) -> list[str]:
        if "imagined_return" not in result:
            return []
        lines = [
            "Imagined return: {imagined_return:.4g}, against {imagined_logged_return:.4g} for the "
            "logged behaviour and {imagined_clone_return:.4g} for its clone without noise."
        ]
        if not self.gate.released_at:
            lines.append("No policy beat the clone where the data can tell, so it is the result.")
        lines.append("How far to trust the model:")
        if "logged_return" in result:
            lines.append(
                "  The logged return is {logged_return:.4g}, where it imagines "
                "{imagined_logged_return:.4g}."
            )
        if "multi_step_error" in result:
            lines.append(
                "  After 10 held-out steps it is off by {multi_step_error:.2g} standard deviations."
            )
        lines.append("  {novel_share:.0%} of the policy's imagined steps are unlike the data.")
        return [*self._planner.summary(), *(line.format(**result) for line in lines)]


def _report_of(trial: trials.Trial) -> dict[str, float]:
    return {"imagined_return": trial.returns.mean().item(), "novel_share": float(trial.novel_share)}
