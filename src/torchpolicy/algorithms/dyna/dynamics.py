"""Dynamics: a learned model of an env, with the user's own reward and termination if given."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchpolicy.algorithms.dyna.counts import CountModel
from torchpolicy.algorithms.dyna.model import DynamicsModel
from torchpolicy.config.schema import Config, Target
from torchpolicy.config.targets import locate
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.devices import CPU, moved
from torchpolicy.errors import UserError
from torchpolicy.experience.replay import Replay
from torchpolicy.policy.batches import read_leaves, refuse
from torchpolicy.policy.building import building
from torchpolicy.policy.policy import TorchPolicy, spaces_of
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.checks import Checker
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, Tensors, as_tensors
from torchpolicy.spaces.masks import MASK, MaskLayout
from torchpolicy.spaces.observations import is_image


class Prediction(NamedTuple):
    next_obs: Any  # batched as the observations were
    reward: np.ndarray
    termination: np.ndarray  # its probability
    disagreement: np.ndarray  # between the members, in standard deviations of the change
    next_action_mask: np.ndarray | None  # if the env gives masks beside its observation


class Dynamics:
    """Get one from `torchpolicy.load_dynamics`."""

    def __init__(self, env: Spaces, config: Config, model: DynamicsModel | CountModel) -> None:
        self.spaces, self.config, self.model = env, config, model
        self._obs, self._actions = Leaves("obs", env.observation), Leaves("action", env.action)

    @classmethod
    def of_ensemble(
        cls, env: Spaces, config: Config, weights: Arrays | None, device: torch.device = CPU
    ) -> "Dynamics":
        with torch.random.fork_rng(devices=[]), building(config, weights):
            torch.default_generator.manual_seed(derive_seed(config.seed, Stream.DYNAMICS))
            model = DynamicsModel(env, config)
        if weights is not None:
            model.set_weights(weights)
        return cls(env, config, model.to(device))

    @cached_property
    def functions(self) -> dict[str, tuple[Target, Callable[..., Any]]]:
        """The user's, by the output that each replaces."""
        loss = self.config.settings.loss
        given = {"reward": loss.reward_function, "termination": loss.termination_function}
        return {k: (x, locate(f"loss.{k}_function", x)) for k, x in given.items() if x is not None}

    def predict(
        self,
        obs_batch: Any,
        actions: Any,
        *,
        action_mask: Any = None,
        rng: np.random.Generator | int | None = None,
    ) -> Prediction:
        """The ensemble's mean; or with `rng`, a sample such as the policy trains on."""
        rows = read_leaves("obs", self._obs, obs_batch, 1)
        count = len(next(iter(rows.values())))
        rows |= read_leaves("actions", self._actions, actions, (count,))
        for leaves in (self._obs, self._actions):
            refuse(Checker(leaves).first_fault(rows))
        if self.spaces.masked:
            if action_mask is None:
                raise UserError("this model was trained with action masks: pass action_mask.")
            rows[MASK] = MaskLayout(*self.spaces[:2]).flatten(action_mask, count)
        rows |= {} if rng is None else self.model.noise(np.random.default_rng(rng), count)
        outputs = self.step(as_tensors({name: array.copy() for name, array in rows.items()}))
        next_obs = self._obs.nest({name: outputs[NEXT + name].numpy() for name in self._obs})
        arrays = {name: tensor.numpy() for name, tensor in outputs.items()}
        self.check(arrays)
        return Prediction(
            next_obs,
            arrays["reward"],
            arrays["termination"],
            arrays["disagreement"],
            arrays.get(NEXT + MASK),
        )

    def step(self, rows: Tensors) -> Tensors:
        """`DynamicsModel.predict`, with the user's functions in place of what they compute."""
        rows = moved(rows, self.model.device)
        outputs = self.model.predict(rows)
        return outputs | {name: self.call(name, rows | outputs) for name in self.functions}

    def call(self, name: str, rows: Tensors) -> Tensor:
        target, function = self.functions[name]
        groups = ((self._obs, ""), (self._actions, ""), (self._obs, NEXT))
        # Copies, since the function may change them.
        given = [x.nest({k: rows[prefix + k].clone() for k in x}) for x, prefix in groups]
        returned = function(*given, **target.options)
        if not isinstance(returned, Tensor | np.ndarray | list | int | float):
            raise UserError(f"{target.target} returned {returned!r}.\nReturn a tensor.")
        result = torch.as_tensor(returned, dtype=torch.float32).detach().to(self.model.device)
        count = len(rows[next(iter(self._obs))])
        if result.shape not in ((count,), (count, 1)):
            raise UserError(
                f"{target.target} returned shape {tuple(result.shape)} for {count} rows.\n"
                "It is given batches of obs, action and next_obs; return one value for each row."
            )
        return result.reshape(count)

    def check(self, outputs: Arrays) -> None:
        """What the user's functions returned. Apart from `step`, which may be traced."""
        for name in self.functions.keys() & outputs.keys():
            values, wanted = outputs[name], "finite" if name == "reward" else "from 0 to 1"
            good = np.isfinite(values) if name == "reward" else (values >= 0) & (values <= 1)
            if not good.all():
                raise UserError(
                    f"{self.functions[name][0].target} returned {values[~good][0]}.\nA {name} must "
                    f"be {wanted}, also for imagined states a little outside those seen."
                )

    @classmethod
    def from_state(cls, state: dict[str, Any], origin: Origin) -> "Dynamics":
        """From a whole checkpoint."""
        origin.check(config := parse(state["config"]), "settings")
        saved, env = state["training"]["algorithm"], spaces_of(state)
        if "weights" in saved["dynamics"]:
            return cls.of_ensemble(env, config, saved["dynamics"]["weights"])
        replay = Replay(env, len(saved["replay"]["columns"]["rewards"]), train_ratio=1, seed=0)
        replay.load_state(saved["replay"])
        model = CountModel(env, replay, config.env.action_masks)
        model.update()
        return cls(env, config, model)


def refuse_what_has_no_model(policy: TorchPolicy) -> None:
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
