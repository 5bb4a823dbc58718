"""What a loss gets: the network's view of a batch, each part computed when it is first read."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchpolicy.errors import UserError
from torchpolicy.losses.interface import Columns, Output
from torchpolicy.models import Model
from torchpolicy.policy.network import Network
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Tensors
from torchpolicy.spaces.masks import MASK

LOWEST_LOGIT = -1e4  # what a loss sees of a masked one: a probability of 0, but safe to square
RESAMPLE = "resample."  # before the name of the noise for `resample`


class NetworkOutput(Output):
    def __init__(
        self,
        network: Network,
        inputs: Tensors,
        targets: nn.ModuleDict,
        steps: int = 1,
        keep: Tensor | None = None,
        skipped: frozenset[str] = frozenset(),
    ) -> None:
        """`inputs` are sequences of `steps` rows. Only the rows in `keep` are shown."""
        self.model, self._network, self._targets = network.model, network, targets
        self._inputs, self._steps, self._keep = Columns(inputs), steps, keep
        self._skipped = skipped

    def __repr__(self) -> str:
        return f"Output of {type(self.model).__name__}"

    def kept(self, rows: Any) -> Any:
        keep = self._keep
        return rows if keep is None else tree_map_only(Tensor, lambda x: x[keep], rows)

    @cached_property
    def _encoded(self) -> Any:
        return self._network.encode(self._inputs)

    @cached_property
    def recurrence(self) -> tuple[Any, list[Tensor]]:
        """Every row's features, and each sequence's last state."""
        return self._network.features(self._encoded, self._inputs, self._steps)

    @cached_property
    def _heads(self) -> Any:
        return self.kept(self._network.heads(self.recurrence[0], self._inputs))

    @cached_property
    def _samples(self) -> Tensors:
        if self._has_only_actions:
            return self.kept(self._network.distribution.from_env(self._inputs, "action"))
        return Columns(self.kept({k: x for k, x in self._inputs.items() if k.startswith("sample")}))

    @property
    def _has_only_actions(self) -> bool:
        """As a replay's batch has."""
        first = next(iter(self._network.actions))
        return first in self._inputs and "sample" + first.removeprefix("action") not in self._inputs

    @property
    def reward_scale(self) -> Tensor:
        """What turns a reward into the critic's normalised units."""
        return self._network.value_normalizer.scale[0]

    @property
    def obs(self) -> Any:
        """Encoded, as the model's `encode` gets it."""
        return self.kept(self._encoded)

    @property
    def features(self) -> Any:
        """As the model's `forward` gets them."""
        return self.kept(self.recurrence[0])

    @property
    def action(self) -> Tensor:
        """The batch's as the env got it, [B, size]: one-hot, or with the bounds at -1 and 1."""
        distribution = self._network.distribution
        if self._has_only_actions:
            return self.kept(distribution.encode_actions(self._inputs))
        return distribution.encode(distribution.clipped(self._samples))

    def greedy(self, logits: Tensor) -> Tensor:
        """The most likely legal action under those outputs, encoded as `action` is."""
        distribution = self._network.distribution
        legal = self._network.masked(logits, self.kept(dict(self._inputs)))
        return distribution.encode(distribution.choose(legal, {}))

    @cached_property
    def logits(self) -> Tensor:  # type: ignore[override]
        is_masked = MASK in self._inputs or self._network.masks.observed
        return self._heads[0].clamp(min=LOWEST_LOGIT) if is_masked else self._heads[0]

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self._heads[1]

    @cached_property
    def logp(self) -> Tensor:  # type: ignore[override]
        return self._network.distribution.log_prob(self._heads[0], self._samples)

    @cached_property
    def entropy(self) -> Tensor:  # type: ignore[override]
        return self._network.distribution.entropy(self._heads[0])

    @cached_property
    def overshoot(self) -> Tensor | None:  # type: ignore[override]
        return self._network.distribution.overshoot(self._heads[0])

    @cached_property
    def next(self) -> "NetworkOutput":
        """The same at the next observation, which has no `logp` or `action`."""
        if "episode_start" in self._network.env_inputs:
            raise UserError(
                "output.next needs a model with no memory, and no prev_action or prev_reward.\n"
                "Read the raw batch['next_obs'] instead."
            )
        names = [*self._network.obs, MASK] if MASK in self._inputs else self._network.obs
        inputs = {name: self._inputs[NEXT + name] for name in names}
        inputs |= {k: x.flip(0) for k, x in self._inputs.items() if k.startswith(RESAMPLE)}
        return NetworkOutput(self._network, inputs, self._targets, keep=self._keep)

    def is_due(self, group: str) -> bool:
        """False where this update will not move that group, so a loss can leave its term out."""
        return group not in self._skipped

    def target(self, name: str, *inputs: Any) -> Any:
        """Calls the slow copy of one of the model's sub-modules. Its weights take no gradient.
        The copy of the whole model takes `obs`."""
        if name not in self._targets:
            raise UserError(f"{name} has no target copy.\nAdd +groups.{name}.target_rate=0.01.")
        target: Any = self._targets[name]
        return target(target.encode(*inputs)) if isinstance(target, Model) else target(*inputs)

    def resample(self) -> tuple[Tensor, Tensor]:
        """A new action, encoded as `action` is, and its log-probability. Where it is continuous,
        gradients flow through it."""
        distribution, logits = self._network.distribution, self._heads[0]
        noise = {k.removeprefix(RESAMPLE): x for k, x in self._inputs.items() if RESAMPLE in k}
        if not noise:
            raise UserError(
                'resample works only in a loss, which must have @losses.needs("noise").'
            )
        samples = distribution.choose(logits, self.kept(noise))
        return distribution.encode(samples), distribution.log_prob(logits, samples)
