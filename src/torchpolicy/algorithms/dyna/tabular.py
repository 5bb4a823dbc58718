"""The planner of finite worlds: it acts on a hopeful plan, and teaches the policy a plain one."""

import math
from typing import Any

import numpy as np
import torch

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.cloning.demonstrations import fit_normalizers
from torchpolicy.algorithms.dyna.counts import MOST_ACTIONS, CountModel, count_values
from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.imitation import MINIBATCH, Imitation
from torchpolicy.algorithms.dyna.real_steps import steps_in
from torchpolicy.algorithms.dyna.settings import ensemble_key
from torchpolicy.algorithms.dyna.trials import ImaginedTrials
from torchpolicy.errors import UserError
from torchpolicy.experience.replay import Replay
from torchpolicy.fastpath import Modes
from torchpolicy.runs.stateful import Stateful
from torchpolicy.schedules import value_at
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, as_tensors, categories

SWEEPS_FOR_A_STEP, SWEEPS_FOR_A_ROUND = 200, 20_000
MOST_BACKUPS = 400_000  # before a real step, so that large worlds do not slow each one
UPDATES_BETWEEN_CHECKS, MOST_UPDATES, MOST_LAST_UPDATES = 50, 200, 20_000
MOST_PAIRS = 10_000_000


def can_count(env: Spaces) -> bool:
    actions = Leaves("action", env.action)
    return not any(x.is_box for x in actions.values()) and count_values(actions) <= MOST_ACTIONS


def tries_counts(setup: Setup) -> bool:
    """Whether a run starts with them. It goes on with them while they suffice."""
    config = setup.policy.config
    if setup.saved:
        return "weights" not in setup.saved["dynamics"]
    if config.settings.planner != "auto":
        return bool(config.settings.planner == "counts")
    # A plan from the first few steps would overwrite a good policy.
    starts_afresh = config.init_from is None or steps_in(setup.start or {}) is not None
    return starts_afresh and can_count(setup.policy.spaces) and not ensemble_key(config)


class CountPlanner(Stateful):
    def __init__(self, algorithm: Algorithm, replay: Replay, episodes: int) -> None:
        policy, config = algorithm.policy, algorithm.config
        if not can_count(policy.spaces):
            raise UserError(
                f"planner=counts needs up to {MOST_ACTIONS} discrete actions, but the env has "
                f"{policy.action_space}.\nRemove it."
            )
        self._algorithm, self._replay, self._clip = algorithm, replay, config.env.reward_clip
        self.model = CountModel(policy.spaces, replay, config.env.action_masks)
        dynamics = Dynamics(policy.spaces, config, self.model)
        self.trials = ImaginedTrials(policy, dynamics, replay, episodes, Modes(compile=False))
        self._imitation = Imitation(algorithm, replay)
        self._hopes = np.zeros((0, self.model.choices.size))  # the optimistic plan's values
        self._values = np.zeros(0)  # of the states, in the plain plan
        self._is_stale, self._measured, self._rounds = True, 0, 0
        self.agreement = 1.0

    def suffices(self, budget: int) -> bool:
        """Whether counts beat a network, which can guess at states that it has not met."""
        if self._algorithm.settings.planner == "counts":
            return True
        self._count()
        obs = Leaves("obs", self._algorithm.policy.observation_space)
        actions, first = self.model.choices.size, next(iter(obs.values()))
        if self.model.size * actions > MOST_PAIRS:
            return False
        is_one_label = len(obs) == 1 and not first.is_box and len(categories(first.space)[0]) == 1
        if is_one_label or count_values(obs) * actions <= budget:
            return True
        return self.model.size <= min(self._replay.size / 2, budget / actions)

    def _count(self) -> None:
        self._is_stale |= self.model.update(self._clip or math.inf)

    def _gamma(self) -> float:
        return value_at(self._algorithm.settings.loss.gamma, self._algorithm.steps)

    def explore(self, frame: Arrays, rng: np.random.Generator) -> Arrays:
        """An untried action if there is one, and otherwise the way to what is least known."""
        self._count()
        model = self.model
        legal, chosen = model.choices.legal(frame, self._algorithm.config.env.action_masks), []
        for state, allowed in zip(model.states(frame), legal, strict=True):
            best = allowed if state < 0 else allowed & (model.tries[state] == 0)
            if not best.any():
                if self._is_stale or state >= len(self._hopes):
                    sweeps = max(min(SWEEPS_FOR_A_STEP, MOST_BACKUPS // model.tries.size), 2)
                    self._hopes = model.plan(self._gamma(), 1, self._hopes.max(1), sweeps)
                    self._is_stale = False
                best = allowed & (self._hopes[state] == self._hopes[state][allowed].max())
            chosen.append(rng.choice(np.flatnonzero(best)))
        return model.choices.actions(np.array(chosen))

    def improve(self, pessimism: float, is_last: bool) -> dict[str, float]:
        """Plans, and trains the policy until it follows the plan in every state."""
        self._count()
        algorithm, model, replay = self._algorithm, self.model, self._replay
        worth = model.plan(self._gamma(), -pessimism, self._values, SWEEPS_FOR_A_ROUND)
        self._values = worth.max(1)
        states = np.flatnonzero(model.examples[: model.size] >= 0)
        worth, columns = worth[states], replay.rows(model.examples[states])
        values = worth.max(1)
        is_best = worth >= values[:, None] - 1e-7 * np.abs(values).max()
        network, new = self._algorithm.policy.network, model.examples[states] >= self._measured
        fit_normalizers(network, as_tensors(columns), np.flatnonzero(new))
        columns["returns"] = values.astype(np.float32)
        fit_normalizers(
            network, as_tensors({"returns": columns["returns"]}), np.arange(len(states))
        )
        self._measured, self._rounds, self._is_stale = replay.size, self._rounds + 1, True

        rng = np.random.default_rng(algorithm.seed(Stream.MINIBATCHES, algorithm.steps))
        most = MOST_LAST_UPDATES if is_last else MOST_UPDATES
        for done in range(0, most + 1, UPDATES_BETWEEN_CHECKS):
            taken = self._policys_choices(columns)
            agrees = is_best[np.arange(len(states)), taken]
            if done == most or (done and agrees.all()):
                break
            algorithm.setup.stop.raise_if_stopped()  # a resume does the round again
            # Among equal actions, the one that it takes already is the easiest to learn.
            columns |= model.choices.actions(np.where(agrees, taken, worth.argmax(1)))
            chances = 1 / len(states) + ~agrees / max((~agrees).sum(), MINIBATCH / 16) / 4
            size, lr = (UPDATES_BETWEEN_CHECKS, MINIBATCH), algorithm.config.optimizer.lr
            for rows in rng.choice(len(states), size, p=chances / chances.sum()):
                self._imitation.step(columns, rows, algorithm.steps, lr)
        self.agreement, acted = agrees.mean().item(), model.tries[states]
        return {
            "counts/states": model.size,
            "counts/untried": (np.isfinite(worth) & (acted == 0)).sum().item(),
            "counts/agreement": self.agreement,
        }

    @torch.no_grad()
    def _policys_choices(self, columns: Arrays) -> np.ndarray:
        network, parts = self._algorithm.policy.network, []
        inputs = as_tensors({name: columns[name] for name in network.env_inputs})
        for rows in torch.arange(len(columns["returns"])).split(2048):
            chosen = network.act({k: x[rows] for k, x in inputs.items()}, [*network.actions])
            parts.append(
                self.model.choices.numbers({k: x.numpy(force=True) for k, x in chosen.items()})
            )
        return np.concatenate(parts)

    def parts(self) -> dict[str, Stateful]:
        return {"dynamics": self}

    def results(self) -> dict[str, Any]:
        return {"planner": "counts", "states": self.model.size, "plan_agreement": self.agreement}

    def summary(self) -> list[str]:
        line = f"It planned exactly, on counts of {self.model.size:,} states."
        if self.agreement < 1:
            line += f" The policy follows that plan in {self.agreement:.1%}; raise model.hidden."
        return [line]

    def state(self) -> dict[str, Any]:
        """The counts follow from the replay."""
        self._count()
        position = [self._hopes, self._values, self._is_stale, self._measured, self.agreement]
        return {"updates": self._rounds, "position": position}

    def load_state(self, state: dict[str, Any]) -> None:
        self._count()
        position = state["position"]
        self._hopes, self._values, self._is_stale, self._measured, self.agreement = position
        self._rounds = state["updates"]
