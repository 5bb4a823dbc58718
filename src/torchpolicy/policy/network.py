"""Everything between a raw observation and a legal action, as functions of named tensors.

Inputs: `obs...`, and where needed `action_mask`, `episode_start`, `prev_action...`, `prev_reward`,
`state_in_N` and `noise...`. Training, evaluation and export all run this one module.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.config.schema import Config, Forgetting
from torchpolicy.config.targets import check_arguments, locate
from torchpolicy.devices import moved
from torchpolicy.errors import UserError
from torchpolicy.models import Model
from torchpolicy.spaces.actions import ActionDistribution
from torchpolicy.spaces.columns import matching
from torchpolicy.spaces.distributions import BoxDistribution, Gaussian, GaussianMixture
from torchpolicy.spaces.encoded_actions import PreviousAction
from torchpolicy.spaces.leaves import Leaves, Spaces, Tensors
from torchpolicy.spaces.masks import MASK, MaskLayout
from torchpolicy.spaces.normalizer import Normalizer
from torchpolicy.spaces.observations import Image, Vector, preprocessor


class Network(nn.Module):
    def __init__(self, env: Spaces, config: Config) -> None:
        super().__init__()
        self.config = settings = config.model
        self.obs, self.actions = Leaves("obs", env.observation), Leaves("action", env.action)
        self.masks = MaskLayout(env.observation, env.action)
        if not config.env.action_masks:
            self.masks.observed = []
        self.masks.check_observed()

        self._preprocessors = {
            name: preprocessor(leaf, settings) for name, leaf in self.obs.items()
        }
        self.preprocessors = nn.ModuleList(self._preprocessors.values())
        self.has_images = any(isinstance(each, Image) for each in self.preprocessors)
        if settings.encoder == "cnn" and not self.has_images:
            raise UserError(
                f"model=cnn needs an image or a grid, but the observations are {env.observation}.\n"
                "Use model=auto."
            )
        self.previous_action = PreviousAction(env.action) if settings.prev_action else None
        # It stays the identity unless it is merged into.
        self.value_normalizer = Normalizer(1, constant_gain=1e4)
        # Those that go on learning. A clone keeps its own, or its actions would shift with them.
        keeps_statistics = config.fine_tune is not None
        self.normalizers = {
            name: each.normalizer
            for name, each in self._preprocessors.items()
            if isinstance(each, Vector) and each.normalizer is not None and not keeps_statistics
        } | ({"returns": self.value_normalizer} if settings.normalize_values else {})

        distribution = ActionDistribution(env.action, self._continuous_distribution())
        model_class = locate("model", settings, Model)
        self.model: Model = model_class(
            self._encoded_space(),
            env.action,
            distribution.num_outputs,
            settings.model_copy(update=settings.options),
        )
        if not self.model.state_sizes and (settings.core or settings.sequence_length):
            raise UserError(
                f"{settings.target} has no state_sizes, so the recurrent settings have no effect.\n"
                "Remove model=lstm, model=gru or model.sequence_length, or give the model a state."
            )
        # Held by the model, so that `model.variables()` lists everything that is learned.
        self.model.add_module("action_distribution", distribution)
        self.state_inputs = [f"state_in_{i}" for i in range(len(self.model.state_sizes))]
        self.state_outputs = [f"state_out_{i}" for i in range(len(self.model.state_sizes))]
        previous = [*self.previous_action.leaves] if self.previous_action else []
        if settings.prev_reward:
            previous.append("prev_reward")
        # What the env must provide at each step.
        self.env_inputs = [*self.obs, *([MASK] if env.masked else []), *previous]
        if previous or self.state_inputs:
            self.env_inputs.append("episode_start")
        self.critic_inputs = matching(self.obs, [f"obs.{key}" for key in settings.critic_only])
        is_known = all(matching(self.obs, [f"obs.{key}"]) for key in settings.critic_only)
        if (
            not is_known
            or {*self.critic_inputs} & {*self.masks.observed}
            or self.critic_inputs == [*self.obs]
        ):
            raise UserError(
                f"model.critic_only={settings.critic_only} must name some entries of a Dict "
                "observation, and leave the actor others and any mask.\n"
                f"It has {', '.join(self.obs)}."
            )
        self.eval()

    @property
    def distribution(self) -> ActionDistribution:
        distribution = self.model.action_distribution
        assert isinstance(distribution, ActionDistribution)
        return distribution

    @property
    def device(self) -> torch.device:
        return self.value_normalizer.shift.device

    def initial_state(self, rows: int) -> dict[str, np.ndarray]:
        sizes = zip(self.state_inputs, self.model.state_sizes, strict=True)
        return {name: np.zeros((rows, size), np.float32) for name, size in sizes}

    def forward(self, inputs: Tensors, steps: int = 1) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Masked logits, the normalised value, and the next state.

        The rows are sequences of `steps` steps laid end to end; the state has one row for each.
        """
        inputs = moved(inputs, self.device)
        features, state = self.features(self.encode(inputs), inputs, steps)
        return *self.heads(features, inputs), state

    def features(self, encoded: Any, inputs: Tensors, steps: int) -> tuple[Any, list[Tensor]]:
        features = self.model.encode(encoded)
        state = [inputs[name] for name in self.state_inputs]
        if state:
            return self._unroll(features, state, inputs.get("episode_start"), steps)
        return features, state

    def heads(self, features: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        rows = inputs[next(iter(self.obs))].shape[0]
        logits, value = self.model(features)
        if logits.shape != (rows, self.model.num_outputs) or value.numel() != rows:
            raise UserError(
                f"{self.config.target} returned shapes {tuple(logits.shape)} and "
                f"{tuple(value.shape)}.\nReturn outputs of shape "
                f"({rows}, {self.model.num_outputs}) and values of shape ({rows},)."
            )
        logits = self.masked(logits, inputs)
        if self.config.outputs_are_values:
            distribution = self.distribution
            value = (logits * distribution.encode(distribution.choose(logits, {}))).sum(1)
        return logits, value.reshape(rows)

    def masked(self, logits: Tensor, inputs: Tensors) -> Tensor:
        names = [MASK] if MASK in inputs else self.masks.observed
        flags = [inputs[name].reshape(logits.shape[0], -1).bool() for name in names]
        if not flags:
            return logits
        return self.distribution.mask(logits, torch.cat(flags, 1) if flags[1:] else flags[0])

    def act(self, inputs: Tensors, wanted: Collection[str] | None = None) -> Tensors:
        """The `wanted` ones of `action...`, `sample...`, `unclipped...`, `logits`, `logp`, `value`
        (in reward units) and `state_out_N`. Samples if `inputs` holds noise."""
        inputs = moved(inputs, self.device)
        with torch.no_grad():
            logits, value, state = self(inputs)
            outputs = self.distribution.choose(logits, inputs)
            outputs.update(zip(self.state_outputs, state, strict=True), logits=logits)
            if wanted is None or "value" in wanted:
                outputs["value"] = self.value_normalizer.invert(value)
            if wanted is None or "logp" in wanted:
                outputs["logp"] = self.distribution.log_prob(logits, outputs)
                outputs |= self.distribution.unclipped(outputs)
        return outputs if wanted is None else {name: outputs[name] for name in wanted}

    def measure(self, batch: Tensors) -> Tensors:
        return {f"moments.{k}": each.measure(batch[k]) for k, each in self.normalizers.items()}

    def merge(self, moments: Tensors, rows: int, forgetting: Forgetting) -> Tensors:
        for name, normalizer in self.normalizers.items():
            power = forgetting.returns if name == "returns" else forgetting.observations
            normalizer.merge(moments[f"moments.{name}"].to(self.device), rows, power)
        return {}

    def encode(self, inputs: Tensors) -> Any:
        encoded = {
            name.removeprefix("obs."): each(inputs[name])
            for name, each in self._preprocessors.items()
        }
        starts = inputs.get("episode_start")
        if self.previous_action is not None:
            encoded["prev_action"] = self.previous_action.encode(inputs, starts)
        if self.config.prev_reward:
            reward = inputs["prev_reward"].float()
            reward = reward if starts is None else reward.masked_fill(starts, 0.0)
            # Logarithmic, so that rewards of any scale suit the first layer.
            encoded["prev_reward"] = (reward.sign() * reward.abs().log1p()).unsqueeze(1)
        return encoded if isinstance(self.model.observation_space, spaces.Dict) else encoded["obs"]

    def _unroll(
        self, features: Any, state: list[Tensor], starts: Tensor | None, steps: int
    ) -> tuple[Tensor, list[Tensor]]:
        def by_step(rows: Tensor) -> tuple[Tensor, ...]:
            return rows.unflatten(0, (-1, steps)).unbind(1) if steps > 1 else (rows,)

        if isinstance(features, dict):
            columns = zip(*map(by_step, features.values()), strict=True)
            sequence: Any = [dict(zip(features, column, strict=True)) for column in columns]
        else:
            sequence = by_step(features)
        fresh = None if starts is None else by_step(starts.unsqueeze(1))
        outputs = []
        for t in range(steps):
            if fresh is not None:
                state = [torch.where(fresh[t], 0.0, tensor) for tensor in state]
            output, state = self.model.step(sequence[t], state)
            outputs.append(output)
        return (torch.stack(outputs, 1).flatten(0, 1) if steps > 1 else outputs[0]), list(state)

    def _encoded_space(self) -> spaces.Space:
        shapes = {k.removeprefix("obs."): each.shape for k, each in self._preprocessors.items()}
        extra = {"prev_action": (self.previous_action.size,)} if self.previous_action else {}
        extra |= {"prev_reward": (1,)} if self.config.prev_reward else {}
        if names := sorted(extra.keys() & shapes.keys()):
            raise UserError(
                f"the observation already has {names[0]}. Remove model.{names[0]}=true."
            )
        boxes = [(k, spaces.Box(-np.inf, np.inf, shape)) for k, shape in (shapes | extra).items()]
        return boxes[0][1] if "obs" in self.obs and not extra else spaces.Dict(boxes)

    def _continuous_distribution(self) -> Any:
        settings, custom = self.config, self.config.distribution
        given = {"init_log_std": settings.init_log_std, "learn_std": not settings.learn_std}
        given["components"] = settings.components > 1
        changed = [key for key, value in (given | {"distribution": custom}).items() if value]
        if changed and not any(leaf.is_box for leaf in self.actions.values()):
            raise UserError(
                f"model.{changed[-1]} has no effect without continuous actions. Remove it."
            )
        if custom is None:
            kind: Any = Gaussian
            if settings.components > 1:
                kind = partial(GaussianMixture, components=settings.components)
            return partial(kind, init_log_std=settings.init_log_std, learns=settings.learn_std)
        if settings.components > 1:
            raise UserError(f"model.components has no effect on {custom.target}. Remove it.")
        distribution = locate("model.distribution", custom, BoxDistribution)
        check_arguments("model.distribution", custom, distribution, given=1)
        return partial(distribution, **custom.options)
