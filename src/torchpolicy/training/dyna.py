"""DYNA (Sutton 1991): take real steps, fit a model to them, and train the policy in the model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchpolicy.data.replay import Replay
from torchpolicy.dynamics import Dynamics
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs import checkpoints
from torchpolicy.runs.metrics import Tally, means
from torchpolicy.schedules import interpolate
from torchpolicy.seeding import (
    Stream,
    derive_seed,
    global_random_state,
    restore_global_random_state,
)
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.spaces.observations import is_image
from torchpolicy.training import plan
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.evaluation import Evaluator
from torchpolicy.training.explorer import Explorer
from torchpolicy.training.gate import Gate, using
from torchpolicy.training.imagination import ImaginedEnvs, Rules
from torchpolicy.training.minibatches import Minibatches
from torchpolicy.training.model_fitting import ModelFitter
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.tensor_rollout import TensorRollout

TRIAL_EPISODES, LONGEST_TRIAL = 16, 1000
CURIOUS_SHARE = 0.5  # of the run


class Dyna(Algorithm):
    """A round is `dynamics.every` real steps, one fit, and `imagination.iterations` iterations."""

    def __init__(
        self,
        policy: TorchPolicy,
        source: EnvSource,
        gate: Gate,
        stored: Arrays | None,
        steps: int,
        updates: int,
        weights: Arrays | None = None,
    ) -> None:
        """`stored` has the rows that the replay starts with, from a dataset or a checkpoint.
        `weights` are the dynamics model's."""
        _refuse_what_has_no_model(policy)
        self._policy, self._gate, self.steps, self.updates = policy, gate, steps, updates
        config, mode = policy.config, plan.rollout_mode(policy)
        assert config.dynamics is not None and config.imagination is not None
        self._every, self._settings = config.dynamics.every, config.imagination
        capacity = max(config.total_steps - steps, 0) + config.env.num_envs
        capacity += len(stored["reward"]) if stored else 0
        ratio = config.loss.train_set_ratio
        self._replay = replay = Replay(
            policy.spaces, capacity, ratio, self._seed(Stream.VALIDATION)
        )
        if stored:
            replay.add(stored)
        dynamics = Dynamics(policy.spaces, config, weights)
        dynamics.model.to(policy.device)
        self._model, self._fitter = dynamics.model, ModelFitter(dynamics, replay, mode)
        # A graph would freeze Python state in the user's functions.
        stepping = Mode.EAGER if dynamics.functions and config.compile is not True else mode
        self._imagined = ImaginedEnvs(dynamics, replay, self._settings.num_envs, stepping)
        self._rollout = TensorRollout(policy, self._imagined, self._seed(Stream.IMAGINATION), mode)
        self._minibatches = Minibatches(
            policy, self._rollout, plan.update_mode(policy), self._seed(Stream.MINIBATCHES)
        )
        self._trial_envs = ImaginedEnvs(dynamics, replay, TRIAL_EPISODES, stepping)
        self._trial = Evaluator(policy, self._trial_envs, config.seed)

        env = source.open_for_training(
            config.env.num_envs, lambda row: self._seed(Stream.ENVS, row)
        )
        self._explorer = Explorer(policy, env, replay, self._seed(Stream.ACTIONS))
        self._tally = Tally()
        self._round_start = steps
        self._undo: Callable[[], None] | None = None
        self._parked: dict[str, Any] | None = None  # the explorer's state, if it is not needed
        self._iteration = 0 if stored else None  # 0 is the fit; None: taking real steps
        self._time_limit = 0  # the longest real episode that was truncated

    def _seed(self, *path: int) -> int:
        return derive_seed(self._policy.config.seed, *path)

    @property
    def mode(self) -> Mode:
        return self._minibatches.mode

    @property
    def busy(self) -> bool:
        return self._iteration is not None

    def advance(self, pause_at: int) -> None:
        if self._iteration is None:
            return self._take_real_step()
        self._undo = self._undo or self._remember()
        if self._iteration == 0:
            rng = np.random.default_rng(self._seed(Stream.DYNAMICS, self.steps))
            self._tally.add_each(self._fitter.fit(rng, self.steps))
        elif self._iteration <= self._settings.iterations:  # a resume may have lowered it
            self._imagine((self._iteration - 1) / self._settings.iterations)
        self._iteration += 1
        if self._iteration > self._settings.iterations:
            self._judge()
            self._iteration, self._round_start, self._undo = None, self.steps, None

    def _remember(self) -> Callable[[], None]:
        """A way back to this point, so that weights that diverge are not what a failure saves."""
        policy, position = self._policy, (self._iteration, self.updates)
        saved, model = policy.state(), checkpoints.snapshot(self._fitter.state())

        def undo() -> None:
            policy.set_weights(saved["weights"])
            policy.updater.load_state(saved["optimizer"])
            self._fitter.load_state(model)
            self._iteration, self.updates = position

        return undo

    def _take_real_step(self) -> None:
        config = self._policy.config
        episodes = self._explorer.step(self.steps)
        self._tally.add_episodes(episodes, config.env.log_info)
        cut = [each.length for each in episodes if self._explorer.env.truncated[each.row]]
        self._time_limit = max([self._time_limit, *cut])
        self.steps += self._explorer.env.num_envs
        crossed = self.steps // self._every > self._round_start // self._every
        if crossed or self.steps >= config.total_steps:
            self._iteration = 0

    def _imagine(self, progress: float) -> None:
        # For schedules, a round's iterations are spread over its real steps.
        timestep = int(self._round_start + progress * (self.steps - self._round_start))
        settings, config = self._settings, self._policy.config
        curiosity = self._curiosity()
        curiosity *= bool(curiosity) and not self._fitter.reward_follows_the_state()
        rules = Rules(
            round(interpolate(settings.horizon, timestep)),
            self._penalty(timestep),
            settings.max_novelty or math.inf,
            curiosity,
            config.env.reward_clip or math.inf,
        )
        self._imagined.imagined.follow(np.arange(self._replay.size), rules)
        self._imagined.reset([self._seed(Stream.IMAGINATION, self.updates)])
        self._rollout.collect(Tally(), StopRequest(), timestep)
        self.updates += self._minibatches.learn(timestep, self._tally)
        self._tally.add_each(self._rollout.statistics())

    def _curiosity(self) -> float:
        """Until there has been both an ending and a reward, a goal may be waiting to be found."""
        rewards, config = self._model.rewards, self._policy.config
        left = 1 - self._round_start / (CURIOUS_SHARE * config.total_steps)
        found = self._model.endings and self._model.seen_rewards.any()
        # A policy from elsewhere may already be avoiding every ending.
        if found or left <= 0 or config.init_from or self.steps >= config.total_steps:
            return 0.0
        size = (rewards.mean.square() + rewards.var).sqrt().item() or 1.0
        return self._settings.curiosity * size * left

    def _penalty(self, timestep: int) -> float:
        """As bad as poor rewards for ever, so that no policy gains by passing a wall."""
        if self._curiosity():
            return math.inf  # which means no walls
        rewards, gamma = self._model.rewards, self._policy.config.loss.discounts(timestep)[0]
        poor = (rewards.mean - 2 * rewards.var.sqrt()).maximum(self._model.seen_rewards[0])
        limit = self._policy.config.env.reward_clip or math.inf
        return max(min(poor.item(), 0.0), -limit) / max(1 - gamma, 1e-3)

    def _judge(self) -> None:
        gate, score = self._gate, self._imagined_return()
        self._tally.add_each({"dynamics/imagined_return": score})
        with using(self._policy, gate.weights):  # again, since the model has changed
            gate.bar = self._imagined_return()
        gate.judge(score, self.steps)

    def _imagined_return(self) -> float:
        """Of whole, deterministic episodes from real first states."""
        horizon = min(self._time_limit or LONGEST_TRIAL, LONGEST_TRIAL)
        starts = self._replay.where("episode_start")
        self._trial_envs.imagined.follow(starts, Rules(horizon, self._penalty(self.steps)))
        trial = self._trial.run(TRIAL_EPISODES, StopRequest(), max_steps=horizon)
        assert trial is not None
        return float(np.mean(trial.returns))

    def statistics(self) -> dict[str, float]:
        return means([self._tally.take()])

    def salvage(self, error: BaseException) -> bool:
        if self._undo is not None:
            self._undo()
        return True  # real steps are dear

    def results(self) -> dict[str, Any]:
        return {"dynamics_updates": self._fitter.updates}

    def state(self) -> dict[str, Any]:
        return {
            "dynamics": self._fitter.state(),
            "replay": self._replay.state(),
            "explorer": self._parked or self._explorer.state(),
            "position": [self._round_start, self._iteration, self._time_limit],
            "actions": self._rollout.rng.bit_generator.state,
            "minibatches": self._minibatches.rng.bit_generator.state,
            **global_random_state(self._policy.device),
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        self._fitter.load_state(state["dynamics"])
        self._replay.load_state(state["replay"])
        self._round_start, self._iteration, self._time_limit = state["position"]
        self._rollout.rng.bit_generator.state = state["actions"]
        self._minibatches.rng.bit_generator.state = state["minibatches"]
        if self.steps >= self._policy.config.total_steps:  # no real step is left to take
            self._parked = state["explorer"]
            restore_global_random_state(state, self._policy.device)
            return None
        env, exact = self._explorer.env, self._explorer.load_state(state["explorer"])
        self.replayed_steps = env.replayed_steps
        restore_global_random_state(state, self._policy.device)
        return self._go_on_in(env, self._policy.config.seed, exact)

    def close(self) -> None:
        self._explorer.env.close()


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
