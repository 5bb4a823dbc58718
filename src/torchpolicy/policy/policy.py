"""TorchPolicy: acting and learning behind one lock, with NumPy in and copies out."""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchpolicy.config.schema import Config
from torchpolicy.config.settings import BUILT_IN
from torchpolicy.config.targets import check_arguments, is_built_in, locate
from torchpolicy.config.trust import ACTING, LEARNING, Origin
from torchpolicy.config.validation import parse
from torchpolicy.devices import CPU
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Modes, Repeated
from torchpolicy.policy.batches import BatchReader, to_numpy
from torchpolicy.policy.building import building
from torchpolicy.policy.hooks import Hooks
from torchpolicy.policy.learner import Learner
from torchpolicy.policy.network import Network
from torchpolicy.policy.objective import PolicyObjective
from torchpolicy.policy.updater import Optimization, Updater
from torchpolicy.runs import checkpoints
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.description import describe, rebuild
from torchpolicy.spaces.leaves import Arrays, Spaces, nearest_zero
from torchpolicy.spaces.masks import MASK

Statistics = dict[str, float]


class Memory(NamedTuple):
    """What `predict` hands from one step of an episode to the next."""

    recurrent: list[np.ndarray]
    actions: Any


class TorchPolicy:
    """Get one from `torchpolicy.load`. docs/python.md gives the schema of a batch."""

    def __init__(self, env: Spaces, config: Config, weights: Arrays | None = None) -> None:
        self.spaces, self.config = env, config
        self.origin: Origin | None = None  # of a config whose code is checked before its use
        self._may_learn = False
        self._hooks_may_act = config.hooks is not None
        self.observation_space, self.action_space = env.observation, env.action
        with torch.random.fork_rng(devices=[]), building(config, weights):
            torch.default_generator.manual_seed(derive_seed(config.seed, Stream.WEIGHTS))
            self.network = Network(env, config)
        self.model = self.network.model
        users_model = not (is_built_in(config.model) and is_built_in(config.model.distribution))
        self.modes = Modes(config.compile, users_model, not is_built_in(config.loss))
        self.has_critic = True
        self._own_weights: Arrays | None = None  # while it is `using` others
        self._reader = BatchReader(self.network)
        self._rng = np.random.default_rng()
        self._lock = threading.RLock()
        self._flatten_parameters()
        if weights is not None:
            self.set_weights(weights)

    @cached_property
    def hooks(self) -> Hooks | None:
        """Made on first use, since a deployed policy seldom needs them."""
        if (section := self.config.hooks) is None:
            return None
        if self.origin is not None:
            self.origin.check(self.config, "hooks")
        kind = locate("hooks", section, Hooks)
        check_arguments("hooks", section, kind, given=0)
        hooks: Hooks = kind(**section.options)
        self._hooks_may_act = type(hooks).extra_outputs is not Hooks.extra_outputs
        return hooks

    def _process_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        if self.hooks is not None:
            self.hooks.process_gradients(gradients)

    def _extra_outputs(self, arrays: Arrays, timestep: int) -> Arrays:
        try:
            hooks = self.hooks
        except UserError as error:  # they can only add to `extra`, so acting goes on
            warnings.warn(f"acting without the run's hooks: {error}", stacklevel=3)
            hooks, self._hooks_may_act = None, False
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        added = hooks.extra_outputs(tensors, timestep) if hooks else {}
        return {name: to_numpy(name, value).copy() for name, value in added.items()}

    def _flatten_parameters(self) -> None:
        config, modes = self.config, self.modes
        process = self._process_gradients if config.hooks else None
        settings = config.optimizer, config.grad_clip, config.groups, config.learning_rate
        is_users = modes.users_model or modes.users_loss or config.loss.algorithm not in BUILT_IN
        optimization = Optimization(
            "optimizer", *settings, process, meets_users_code=is_users or bool(config.hooks)
        )
        self.updater = Updater(self.model, optimization)
        self.targets = nn.ModuleDict({k: x.module for k, x in self.updater.targets.items()})
        self.objective = PolicyObjective(self.network, self.targets, config)
        self.learner = Learner(self.objective, self.updater, modes.learning_on_batches)
        self._act = Repeated(self.network.act, self.network, modes.acting, exact_rows=1000)

    @property
    def device(self) -> torch.device:
        return self.network.device

    def to(self, device: torch.device | str) -> "TorchPolicy":
        """Moves the weights and the optimizer. Arguments and results stay NumPy arrays."""
        with self._lock:
            if torch.device(device) != self.device:
                optimizer = checkpoints.snapshot(self.updater.state())
                updates = self.updater.updates
                self.network.to(device)
                self._flatten_parameters()
                self.updater.load_state(optimizer)
                self.updater.updates = updates
        return self

    def is_recurrent(self) -> bool:
        return bool(self.model.state_sizes)

    def num_state_tensors(self) -> int:
        return len(self.model.state_sizes)

    def get_initial_state(self, batch_size: int = 1) -> list[np.ndarray]:
        return list(self.network.initial_state(batch_size).values())

    def predict(
        self,
        obs: Any,
        state: Memory | None = None,
        explore: bool = False,
        *,
        action_mask: Any = None,
        prev_reward: float | None = None,
        deterministic: bool | None = None,  # SB3's name for the opposite of `explore`
    ) -> tuple[Any, Memory | None]:
        """The action for one observation, and the state to pass next. None starts an episode."""
        network = self.network
        previous: dict[str, Any] = {}
        if state is not None and not isinstance(state, Memory):
            raise UserError("state must be what predict last returned, or None.")
        if state is not None and network.config.prev_reward:
            if prev_reward is None:
                raise UserError("this policy was trained with model.prev_reward: pass prev_reward.")
            previous["prev_rewards"] = [prev_reward]
        actions, following, _ = self.compute_actions(
            self._reader.as_batch(obs),
            state and state.recurrent,
            explore if deterministic is None else not deterministic,
            action_mask=None if action_mask is None else network.masks.flatten(action_mask)[None],
            prev_actions=state and state.actions,
            **previous,
        )
        action = network.actions.nest(
            {k: x.pick(actions)[0].copy() for k, x in network.actions.items()}
        )
        return action, Memory(following, actions) if "episode_start" in network.env_inputs else None

    def compute_actions(
        self,
        obs_batch: Any,
        state: Sequence[Any] | None = None,
        explore: bool = False,
        *,
        episode_start: Any = None,
        action_mask: Any = None,
        prev_actions: Any = None,
        prev_rewards: Any = None,
        timestep: int = 0,
    ) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """Legal actions, the next state, and `value`, `logp`, `logits` and `unclipped_actions`."""
        network = self.network
        if self.spaces.masked and action_mask is None:
            warnings.warn("trained with action masks: pass action_mask", stacklevel=2)
        inputs = self._reader.for_acting(
            {
                "obs": obs_batch,
                "state": state,
                "episode_start": episode_start,
                MASK: action_mask,
                "prev_actions": prev_actions,
                "prev_rewards": prev_rewards,
            }
        )
        placeholders = {}
        if network.critic_inputs and network.critic_inputs[0] not in inputs:
            private = {name: network.obs[name] for name in network.critic_inputs}
            inputs |= (placeholders := nearest_zero(private, len(next(iter(inputs.values())))))
        with self._lock:
            if explore:
                inputs |= network.distribution.noise(self._rng, len(next(iter(inputs.values()))))
            outputs = self._act(inputs)
        if placeholders:
            outputs["value"][:] = np.nan
        extra: dict[str, Any] = {name: outputs[name] for name in ("value", "logp", "logits")}
        unclipped = {k: outputs["unclipped" + k.removeprefix("action")] for k in network.actions}
        extra["unclipped_actions"] = network.actions.nest(unclipped)
        if self._hooks_may_act:
            extra |= self._extra_outputs(inputs | outputs, timestep)
        return network.actions.nest(outputs), [outputs[k] for k in network.state_outputs], extra

    def compute_gradients(
        self, batch: Mapping[str, Any], timestep: int = 0
    ) -> tuple[list[np.ndarray], Statistics]:
        """Unclipped gradients, one for each of `model.trainable_variables()`, and statistics."""
        self._check_learning_code()
        inputs = self._reader.for_learning(batch, self.objective.needs)
        with self._lock:
            self._follow_parameters()
            found = self.learner.gradient_of(inputs, timestep)
            gradients = self.updater.split(found.flat)
            statistics = zip(found.tags, found.statistics, strict=True)
        return [gradient.numpy() for gradient in gradients.values()], dict(statistics)

    def apply_gradients(self, gradients: Sequence[Any], timestep: int = 0) -> Statistics:
        """Clips the gradients and takes one optimizer step, with the schedule at `timestep`."""
        self._check_learning_code()
        with self._lock:
            self._follow_parameters()
            parameters = self.updater.parameters
            if len(gradients) != len(parameters):
                raise UserError(f"got {len(gradients)} gradients for {len(parameters)} variables.")
            arrays = _matching(dict(zip(parameters, gradients, strict=True)), parameters)
            flat = np.concatenate([array.ravel() for array in arrays.values()], dtype=np.float32)
            norm = self.updater.apply(torch.from_numpy(flat), timestep, is_limited=False)
        rate = self.config.learning_rate(timestep, self.config.optimizer.lr)
        return {"grad/global_norm": norm, "schedule/lr": rate}

    def learn_on_batch(self, batch: Mapping[str, Any], timestep: int = 0) -> Statistics:
        with self._lock:
            gradients, statistics = self.compute_gradients(batch, timestep)
            return statistics | self.apply_gradients(gradients, timestep)

    def _check_learning_code(self) -> None:
        if self.origin is not None and not self._may_learn:
            self.origin.check(self.config, *LEARNING)
            self._may_learn = True

    def _follow_parameters(self) -> None:
        trainable = [id(p) for p in self.model.parameters() if p.requires_grad]
        if trainable != [*map(id, self.updater.parameters.values())]:
            self._flatten_parameters()
        self.updater.follow_parameters()

    def get_weights(self) -> Arrays:
        """Parameters, buffers and normaliser statistics, by name."""
        with self._lock:
            return {
                name: x.numpy(force=True).copy() for name, x in self.network.state_dict().items()
            }

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        with self._lock:
            own = self.network.state_dict()
            if wrong := sorted(own.keys() ^ weights.keys()):
                problem = "lack" if wrong[0] in own else "have an unknown"
                raise UserError(f"the weights {problem} {wrong[0]}; they are another model's.")
            arrays = _matching(weights, own)
            self.network.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()})
            if not self.learner.updates:  # so that they start as copies of these weights
                for target in self.updater.targets.values():
                    target.follow(1.0)

    @contextmanager
    def using(self, weights: Arrays | None) -> Iterator[None]:
        """The policy has these weights, if there are any, inside the block."""
        if weights is not None:
            self._own_weights = self.get_weights()
            self.set_weights(weights)
        try:
            yield
        finally:
            self.take_back_weights()

    def take_back_weights(self) -> None:
        if self._own_weights is not None:
            self.set_weights(self._own_weights)
            self._own_weights = None

    def model_buffers(self) -> list[torch.Tensor]:
        """Those that are saved, such as batch norm's statistics."""
        saved = self.model.state_dict()
        return [buffer for name, buffer in self.model.named_buffers() if name in saved]

    def export_model(self, path: str | PathLike[str]) -> Path:
        """Writes the deterministic policy as `.onnx` or `.pt2`, after checking it against this."""
        from torchpolicy.policy.export import export

        with self._lock:
            on_cpu = self if self.device == CPU else self.from_state(self.state())
            return export(on_cpu.network, Path(path))

    def export_checkpoint(self, path: str | PathLike[str]) -> Path:
        """Writes a `.safetensors` file, or a directory, that `torchpolicy.load` opens."""
        file = checkpoints.export_path(Path(path))
        checkpoints.write(file, self.state())
        return file

    def state(self) -> dict[str, Any]:
        with self._lock:
            return {
                "config": self.config.to_dict(),
                "observation_space": describe(self.observation_space),
                "action_space": describe(self.action_space),
                "masked": self.spaces.masked,
                "weights": self.get_weights(),
                "has_critic": self.has_critic,
                "updates": self.learner.updates,
                "hooks_may_act": self._hooks_may_act,
                "trainable": list(self.updater.parameters),
                "optimizer": checkpoints.snapshot(self.updater.state()),
            }

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy.deepcopy`, and for sending a policy to another process."""
        return type(self).from_state, (self.state(), None, self.origin)

    @classmethod
    def from_state(
        cls, state: dict[str, Any], config: Config | None = None, origin: Origin | None = None
    ) -> "TorchPolicy":
        """With the `origin` of a state from a file, the code that it names is checked first."""
        config = config or parse(state["config"])
        if origin is not None:
            origin.check(config, *ACTING)
        policy = cls(spaces_of(state), config, state["weights"])
        policy.origin = origin
        policy._hooks_may_act &= state.get("hooks_may_act", True)
        for name, parameter in policy.model.named_parameters():
            parameter.requires_grad_(name in state["trainable"])
        policy._follow_parameters()
        policy.updater.load_state(state["optimizer"])
        policy.has_critic, policy.updater.updates = state["has_critic"], state["updates"]
        return policy


def spaces_of(state: dict[str, Any]) -> Spaces:
    observation, action = rebuild(state["observation_space"]), rebuild(state["action_space"])
    return Spaces(observation, action, state["masked"])


def _matching(given: Mapping[str, Any], own: Mapping[str, torch.Tensor]) -> Arrays:
    arrays = {name: to_numpy(name, value) for name, value in given.items()}
    for name, array in arrays.items():
        if array.shape != own[name].shape:
            raise UserError(f"{name} has shape {tuple(own[name].shape)}, but got {array.shape}.")
    return arrays
