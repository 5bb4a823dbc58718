"""An ensemble that predicts an env's next state, reward and termination.

Its functions take named tensors: the leaves of the state and of the action and, where the step has
been seen, the columns of a `Replay`.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from torchpolicy.algorithms.dyna.settings import ModelSettings
from torchpolicy.config.schema import Config
from torchpolicy.devices import moved
from torchpolicy.losses.dynamics import euclidean_norm, gaussian_likelihood, squared_error
from torchpolicy.models.ensemble import Ensemble
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.encoded_actions import ActionEncoder
from torchpolicy.spaces.leaves import Arrays, Spaces, Tensors
from torchpolicy.spaces.normalizer import Normalizer
from torchpolicy.spaces.states import States

MARGIN = 0.25  # how far beyond the range seen a predicted state may lie, as a share of that range
OFFLINE_MARGIN = 0.02
LOG_STD_RANGE = (-5.0, 1.0)
OUTCOME_HIDDEN = [64, 64]
# An empty range, as [lowest, highest].
_NOTHING = torch.tensor([[np.inf], [-np.inf]], dtype=torch.float32)


class DynamicsModel(nn.Module):
    """`transition` predicts the next state, and `outcome` the reward and termination from both
    states. So a sampled state gets the ending that belongs to it, and a threshold on the next
    state is learned as one."""

    seen: Tensor
    seen_rewards: Tensor
    survived: Tensor
    limits: Tensor
    valid_range: Tensor
    bounds: Tensor
    endings: Tensor
    elites: Tensor
    usual_disagreement: Tensor

    def __init__(self, env: Spaces, config: Config) -> None:
        super().__init__()
        run: ModelSettings = config.settings
        self.config = settings = run.dynamics
        self.states, self.actions = States(env), ActionEncoder("action", env.action)
        size, dtype = self.states.size, self.states.dtype
        # The gain keeps the model's errors out of what has never varied.
        self.deltas = Normalizer(size, dtype, constant_gain=1e4)
        self.rewards = Normalizer(1, constant_gain=1e4)
        self._gaussian = settings.objective == "gaussian"
        self._shares = [size, size * self._gaussian, self.states.num_logits]
        self.num_features = features = size + self.states.num_logits
        inputs = features + self.actions.size
        self.transition = Ensemble(settings.members, [inputs, *settings.hidden, sum(self._shares)])
        self.outcome = Ensemble(1, [inputs + features, *OUTCOME_HIDDEN, 2])
        self._has_dataset = bool(run.data_source or config.init_from)
        # With no real step to correct it, a policy would live just past the last survivor.
        self._leeway = MARGIN if config.traits.needs_env else OFFLINE_MARGIN
        self._learns_reward = run.loss.predict_reward
        self._learns_ending = run.loss.termination_function is None

        self.register_buffer("seen", _NOTHING.repeat(1, size).to(dtype))
        self.register_buffer("seen_rewards", _NOTHING.clone())
        for name in ("survived", "limits", "valid_range"):
            self.register_buffer(name, self.seen.clone())
        self.register_buffer("bounds", torch.tensor(self.states.bounds()).to(dtype), False)
        self.register_buffer("endings", torch.zeros(()))
        self.register_buffer("usual_disagreement", torch.ones(()))
        self.register_buffer("elites", torch.arange(settings.elites or settings.members))

    @property
    def device(self) -> torch.device:
        return self.seen.device

    def set_weights(self, weights: Arrays) -> None:
        self.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})

    def observe(self, rows: Tensors) -> None:
        """Adds new transitions to the statistics."""
        rows = moved(rows, self.device)
        before, after = self.states.vector(rows), self.states.vector(rows, NEXT)
        changes, alive = (after - before)[rows["known"]], after[~rows["terminated"]]
        rewards = rows["rewards"].unsqueeze(1)
        normalizers = self.states.normalizer, self.deltas, self.rewards
        for normalizer, values in zip(normalizers, (before, changes, rewards), strict=True):
            if values.numel():
                normalizer.merge(normalizer.measure(values), len(values))
        _widen(self.seen, torch.cat([before, after]))
        _widen(self.survived, torch.cat([before, alive]))
        _widen(self.seen_rewards, rewards)
        (low, high), margin = self.seen, MARGIN * (self.seen[1] - self.seen[0])
        # Within the space's bounds too, unless the env itself has stepped outside them.
        self.limits[0] = (low - margin).maximum(self.bounds[0].minimum(low))
        self.limits[1] = (high + margin).minimum(self.bounds[1].maximum(high))
        # Where only terminal states lie farther out, the range ends just past the last survivor.
        # It is open at a bound, which may simply stop the state, and for a constant entry.
        inside = torch.stack([self.limits[0] > self.bounds[0], self.limits[1] < self.bounds[1]])
        open_ends = self.limits.where(inside & (high > low), -_NOTHING.to(low))
        fatal = self.survived.lerp(self.seen, self._leeway)
        self.valid_range.copy_(fatal.where(self.survived != self.seen, open_ends))
        self.endings += rows["terminated"].sum()

    def rewards_differ(self) -> bool:
        return bool(self.seen_rewards[0] < self.seen_rewards[1])

    def endings_matter(self) -> bool:
        """Whether it has seen one, and a reward to win or lose by it."""
        return bool(self.endings and self.seen_rewards.any())

    def loss(self, rows: Tensors) -> Tensor:
        """[members]. The rows are one share for each member, laid end to end."""
        rows = moved(rows, self.device)
        members, inputs = self.config.members, self._inputs(rows)
        outputs = self.transition(inputs.unflatten(0, (members, -1))).flatten(0, 1)
        mean, spread, logits = outputs.split(self._shares, dim=-1)
        states, terms = self.states, []
        if states.size:
            error = mean - self.deltas(states.vector(rows, NEXT) - states.vector(rows)).float()
            if self._gaussian:
                terms.append(gaussian_likelihood(error, _log_std(spread)))
            else:
                is_norm = self.config.objective == "norm"
                terms.append((euclidean_norm if is_norm else squared_error)(error))
        if states.num_logits:
            terms.append(states.cross_entropy(logits, rows))
        total = torch.stack(terms).sum(0) * rows["known"]

        following = states.features(rows, NEXT)
        if self._has_dataset:  # where it lacks an episode's last state, a prediction stands in
            guess = states.decode(self._moved(rows, mean.detach()), logits.detach(), {})
            following = following.where(rows["known"].unsqueeze(1), states.features(guess, NEXT))
        both = torch.cat([inputs, following], dim=1)
        reward, ending = self.outcome(both)[0].unbind(1)
        if self._learns_reward:  # always squared, since a return needs the mean reward
            total = total + (reward - self.rewards(rows["rewards"])).square()
        if self._learns_ending:
            ended = rows["terminated"].float()
            total = total + binary_cross_entropy_with_logits(ending, ended, reduction="none")
        return total.view(members, -1).mean(1)

    def noise(self, rng: np.random.Generator, rows: int) -> Arrays:
        """All the randomness of one `predict`."""
        drawn: Arrays = {"elite": rng.integers(len(self.elites), size=rows)}
        if self._gaussian:
            drawn["noise"] = rng.standard_normal((rows, self.states.size), np.float32)
        return drawn | self.states.noise(rng, rows)

    def predict(self, rows: Tensors) -> Tensors:
        """The next state, `reward`, `termination` (a probability), `disagreement`, `novelty` (that
        over what is usual for real steps) and `out_of_range` (of `valid_range`).

        With noise in `rows` it samples from one elite for each row; otherwise it takes their mean.
        """
        rows = moved(rows, self.device)
        with torch.no_grad():
            inputs = self._inputs(rows)
            outputs = self.transition(inputs).index_select(0, self.elites)
            if "elite" in rows:
                index = rows["elite"].view(1, -1, 1).expand(1, -1, outputs.shape[-1])
                chosen = outputs.gather(0, index)[0]
            else:
                chosen = outputs.mean(0)
            change, spread, logits = chosen.split(self._shares, dim=-1)
            if "noise" in rows:
                change = torch.addcmul(change, rows["noise"], _log_std(spread).exp())
            free = self._moved(rows, change)
            vector = free.clamp(self.limits[0], self.limits[1])
            following = self.states.decode(vector, logits, rows)
            both = torch.cat([inputs, self.states.features(following, NEXT)], dim=1)
            reward, ending = self.outcome(both)[0].unbind(1)
            out_of_range = (free < self.valid_range[0]) | (free > self.valid_range[1])
            disagreement = self._disagreement(outputs)
            return following | {
                "reward": self.rewards.invert(reward).clamp(*self.seen_rewards),
                "termination": ending.sigmoid() * (self.endings > 0),
                "disagreement": disagreement,
                "novelty": disagreement / self.usual_disagreement,
                "out_of_range": out_of_range.any(1),
            }

    def _inputs(self, rows: Tensors) -> Tensor:
        return torch.cat([self.states.features(rows), self.actions(rows)], dim=1)

    def _moved(self, rows: Tensors, change: Tensor) -> Tensor:
        return self.states.vector(rows) + self.deltas.invert(change.to(self.states.dtype))

    def _disagreement(self, outputs: Tensor) -> Tensor:
        """The members' standard deviation: the root of its mean square over what they predict."""
        means, _, logits = outputs.split(self._shares, dim=-1)
        if self.states.num_logits:
            chances = self.states.probabilities(logits.flatten(0, 1))
            means = torch.cat([means, chances.unflatten(0, logits.shape[:2])], dim=-1)
        return (means - means.mean(0)).square().mean((0, 2)).sqrt()


def _widen(seen: Tensor, values: Tensor) -> None:
    seen[0], seen[1] = seen[0].minimum(values.amin(0)), seen[1].maximum(values.amax(0))


def _log_std(raw: Tensor) -> Tensor:
    low, high = LOG_STD_RANGE
    return low + softplus(high - softplus(high - raw) - low)
