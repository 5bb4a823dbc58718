"""DYNA (Sutton 1991): take real steps, fit a model to them, and train the policy in the model."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.fitting import ModelFitter
from torchpolicy.algorithms.dyna.imagination import ImaginedEnvs, Rules
from torchpolicy.algorithms.dyna.settings import DynaSettings
from torchpolicy.algorithms.gate import Gate
from torchpolicy.algorithms.minibatches import Minibatches
from torchpolicy.config.settings import Traits
from torchpolicy.data.transitions import transitions
from torchpolicy.errors import UserError
from torchpolicy.experience.evaluation import Evaluator
from torchpolicy.experience.explorer import Explorer
from torchpolicy.experience.replay import Replay
from torchpolicy.experience.tensor_rollout import TensorRollout
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs import checkpoints
from torchpolicy.runs.metrics import Tally
from torchpolicy.runs.stateful import Attributes, RandomStream, Stateful
from torchpolicy.schedules import interpolate
from torchpolicy.seeding import Stream
from torchpolicy.spaces.columns import info_keys
from torchpolicy.spaces.observations import is_image

TRIAL_EPISODES, LONGEST_TRIAL = 16, 1000
CURIOUS_SHARE = 0.5  # of the run


class Dyna(Algorithm):
    """A round is `dynamics.every` real steps, one fit, and `imagination.iterations` iterations."""

    Settings = DynaSettings
    traits = Traits(costly_steps=True, explores=True)
    settings: DynaSettings
    gate: Gate

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        if "fine_tune.trial_episodes" in typed:
            raise UserError("fine_tune.trial_episodes has no effect: DYNA's trials are imagined.")
        values["fine_tune"]["trial_episodes"] = 0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, config, settings, saved = self.policy, self.config, self.settings, setup.saved
        _refuse_what_has_no_model(policy)
        stored = saved["replay"]["columns"] if saved else None
        if setup.dataset is not None:
            stored = transitions(setup.dataset, policy.spaces, settings.loss.predict_reward)
        capacity = max(config.total_steps - self.steps, 0) + config.env.num_envs
        capacity += len(stored["rewards"]) if stored else 0
        ratio, seed = settings.loss.train_set_ratio, self.seed(Stream.VALIDATION)
        self._replay = replay = Replay(policy.spaces, capacity, ratio, seed)
        if stored:
            replay.add(stored)
        dynamics = Dynamics(policy.spaces, config, saved["dynamics"]["weights"] if saved else None)
        self._model = dynamics.model.to(policy.device)
        self._fitter = ModelFitter(dynamics, replay, setup.modes.of(users_code=False))

        self._imagined = ImaginedEnvs(dynamics, replay, settings.imagination.num_envs, setup.modes)
        context = self.rollout_context()._replace(tally=Tally())  # imagined episodes are not logged
        self._imagined.watch(info_keys(context.columns))
        self._imagined_episodes = context.tally
        self._rollout = TensorRollout(context, self._imagined, self.seed(Stream.IMAGINATION))
        self._minibatches = Minibatches(self, self._rollout)
        self._trial_envs = ImaginedEnvs(dynamics, replay, TRIAL_EPISODES, setup.modes)
        self._trial, self.gate = Evaluator(policy, self._trial_envs, config.seed), Gate(policy)

        assert setup.source is not None
        env = setup.source.open_for_training(config.env.num_envs, partial(self.seed, Stream.ENVS))
        self._explorer = Explorer(
            policy, env, 1, setup.modes.acting, self.seed(Stream.ACTIONS), self.tally, setup.stop
        )
        self._previous = np.full(env.num_envs, -1)  # each env's last row in the replay
        self._lengths = np.zeros(env.num_envs, int)  # of its episode
        self._explorer.is_finished = self.steps >= config.total_steps
        self._round_start = self.steps
        self._undo: Callable[[], None] | None = None
        self._iteration = 0 if stored else None  # 0 is the fit; None: taking real steps
        self._time_limit = 0  # the longest real episode that was truncated

    def parts(self) -> dict[str, Stateful]:
        return {
            "dynamics": self._fitter,
            "replay": self._replay,
            "explorer": self._explorer,
            "position": Attributes(self, "_round_start", "_iteration", "_time_limit"),
            "episodes": Attributes(self, "_previous", "_lengths"),
            "actions": RandomStream(self._rollout.rng),
            "minibatches": RandomStream(self._minibatches.rng),
        }

    @property
    def busy(self) -> bool:
        return self._iteration is not None

    def advance(self) -> None:
        if self._iteration is None:
            return self._take_real_step()
        self._undo = self._undo or self._remember()
        if self._iteration == 0:
            rng = np.random.default_rng(self.seed(Stream.DYNAMICS, self.steps))
            self.tally.add_each(self._fitter.fit(rng, self.steps))
        elif (
            self._iteration <= self.settings.imagination.iterations
        ):  # a resume may have lowered it
            self._imagine((self._iteration - 1) / self.settings.imagination.iterations)
        self._iteration += 1
        if self._iteration > self.settings.imagination.iterations:
            self._run_trial()
            self._iteration, self._round_start, self._undo = None, self.steps, None

    def _remember(self) -> Callable[[], None]:
        """A way back to this point, so that weights that diverge are not what a failure saves."""
        policy, position = self.policy, (self._iteration, self.updates)
        saved, model = policy.state(), checkpoints.snapshot(self._fitter.state())

        def undo() -> None:
            policy.set_weights(saved["weights"])
            policy.updater.load_state(saved["optimizer"])
            self._fitter.load_state(model)
            self._iteration, policy.updater.updates = position

        return undo

    def _take_real_step(self) -> None:
        config = self.config
        self._explorer.collect(self.steps)
        rows = {k: x[0] for k, x in self._explorer.steps.items() if k in self._replay.columns}
        previous = np.where(rows["episode_start"], -1, self._previous)
        known = np.ones(len(previous), bool)
        self._previous = self._replay.add(rows | {"previous": previous, "known": known})
        self._lengths = np.where(rows["episode_start"], 0, self._lengths) + 1
        self._time_limit = int(self._lengths[rows["truncated"]].max(initial=self._time_limit))
        self.steps += self._explorer.env.num_envs
        crossed = (
            self.steps // self.settings.dynamics.every
            > self._round_start // self.settings.dynamics.every
        )
        if crossed or self.steps >= config.total_steps:
            self._iteration = 0

    def _imagine(self, progress: float) -> None:
        # For schedules, a round's iterations are spread over its real steps.
        timestep = int(self._round_start + progress * (self.steps - self._round_start))
        settings, config = self.settings.imagination, self.config
        curiosity = self._curiosity()
        if curiosity and self._fitter.reward_follows_the_state():
            curiosity = 0.0
        rules = Rules(
            round(interpolate(settings.horizon, timestep)),
            self._penalty(timestep),
            settings.max_novelty or math.inf,
            curiosity,
            config.env.reward_clip or math.inf,
        )
        self._imagined.imagined.follow(np.arange(self._replay.size), rules)
        self._imagined.reset([self.seed(Stream.IMAGINATION, self.updates)])
        self._rollout.collect(timestep)
        self._imagined_episodes.rows.clear()
        self._minibatches.learn(timestep)
        self.tally.add_each(self._rollout.statistics())

    def _curiosity(self) -> float:
        """Until there has been both an ending and a reward, a goal may be waiting to be found."""
        rewards, config = self._model.rewards, self.config
        left = 1 - self._round_start / (CURIOUS_SHARE * config.total_steps)
        found = self._model.endings and self._model.seen_rewards.any()
        # A policy from elsewhere may already be avoiding every ending.
        if found or left <= 0 or config.init_from or self.steps >= config.total_steps:
            return 0.0
        size = (rewards.mean.square() + rewards.var).sqrt().item() or 1.0
        return self.settings.imagination.curiosity * size * left

    def _penalty(self, timestep: int) -> float:
        """For leaving the range of real states: a low reward over (1 - gamma)."""
        if self._curiosity():
            return math.inf  # as `Rules` takes it: leaving the range ends no episode
        rewards, gamma = self._model.rewards, self.settings.loss.at(timestep)[0]
        poor = (rewards.mean - 2 * rewards.var.sqrt()).maximum(self._model.seen_rewards[0])
        limit = self.config.env.reward_clip or math.inf
        return max(min(poor.item(), 0.0), -limit) / max(1 - gamma, 1e-3)

    def _run_trial(self) -> None:
        gate, score = self.gate, self._imagined_return()
        self.tally.add_each({"dynamics/imagined_return": score})
        with self.policy.using(gate.weights):  # again, since the model has changed
            gate.bar = self._imagined_return()
        gate.consider(score, self.steps)

    def _imagined_return(self) -> float:
        """Of whole, deterministic episodes from real first states."""
        horizon = min(self._time_limit or LONGEST_TRIAL, LONGEST_TRIAL)
        starts = self._replay.where("episode_start")
        self._trial_envs.imagined.follow(starts, Rules(horizon, self._penalty(self.steps)))
        trial = self._trial.run(TRIAL_EPISODES, StopRequest(), max_steps=horizon)
        assert trial is not None
        return float(np.mean(trial.returns))

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        if self._undo is not None:
            self._undo()
        return True  # whatever the error, since real steps are costly

    def results(self) -> dict[str, Any]:
        return super().results() | {"dynamics_updates": self._fitter.learner.updates}

    def summary(self, result: dict[str, Any]) -> list[str]:
        spent = (result[f"{kind}env_steps"] for kind in ("", "eval_", "resume_"))
        line = "Real steps: {:,} to learn, {:,} to evaluate, {:,} to resume".format(*spent)
        return [*super().summary(result), line]


def _refuse_what_has_no_model(policy: TorchPolicy) -> None:
    network = policy.network
    for name, leaf in network.obs.items():
        if leaf.is_box and is_image(leaf, "auto"):
            raise UserError(
                f"loss=dyna cannot model images, and {name} has shape {leaf.shape}.\n"
                "Use loss=ppo; or, if it is no image, gymnasium.wrappers.FlattenObservation."
            )
    if "episode_start" in network.env_inputs:
        raise UserError(
            "loss=dyna imagines from single states, so it cannot train a recurrent model or use "
            "model.prev_action or model.prev_reward.\nUse model=auto, with "
            "gymnasium.wrappers.FrameStackObservation if the state is hidden; or use loss=ppo."
        )
