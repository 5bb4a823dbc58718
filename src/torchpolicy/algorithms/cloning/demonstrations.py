"""A dataset as the tensors that a network learns from, and how well it does on held-out ones."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.splitting import rows_of
from torchpolicy.data.transitions import columns_of
from torchpolicy.devices import moved
from torchpolicy.errors import UserError
from torchpolicy.policy.network import Network
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.spaces.columns import NEXT, info_keys, matching
from torchpolicy.spaces.distributions import MASKED_LOGIT
from torchpolicy.spaces.leaves import Tensors, as_tensors
from torchpolicy.spaces.masks import MASK

WINDOW = 32  # steps of a recurrent model's validation at a time


def to_batch(dataset: Dataset, policy: TorchPolicy) -> Tensors:
    network, needs = policy.network, policy.objective.needs
    arrays = {f"obs{key}": array for key, array in dataset.observations.items()}
    arrays |= {f"action{key}": array for key, array in dataset.actions.items()}
    if "episode_start" in network.env_inputs:
        arrays["episode_start"] = dataset.episode_start
    if network.previous_action is not None:
        arrays |= {f"prev_action{k}": np.roll(x, 1, axis=0) for k, x in dataset.actions.items()}
    if network.config.prev_reward:
        if dataset.rewards is None:
            raise UserError("model.prev_reward needs a rewards array in the dataset. Remove it.")
        arrays["prev_reward"] = np.roll(dataset.rewards, 1)
    if MASK in network.env_inputs and dataset.masks is not None:
        arrays[MASK] = network.masks.flatten(dataset.masks, len(dataset))
    if needs - {"noise"}:
        columns = columns_of(dataset, policy.spaces)
        if info_keys(needs) or ("rewards" in needs and dataset.rewards is None):
            raise UserError(
                f"the loss needs {sorted(needs)}, but the dataset has no info or no rewards."
            )
        wanted = matching(columns, [*needs, NEXT + MASK] if "next_obs" in needs else needs)
        arrays |= {name: columns[name] for name in wanted}
    batch = as_tensors(arrays)
    distribution, samples = network.distribution, {}
    for rows in _chunks(np.arange(len(dataset)), network):
        chunk = {name: tensor[rows] for name, tensor in batch.items()}
        for name, sample in distribution.from_env(moved(chunk, network.device), "action").items():
            if name not in samples:
                samples[name] = sample.cpu().new_empty((len(dataset), *sample.shape[1:]))
            samples[name][rows] = sample.cpu()
        if (forbidden := first_forbidden(network, chunk)) is not None:
            raise UserError(
                f"{dataset.names[1]} in {dataset.place(int(rows[forbidden]))} is forbidden by its "
                "action mask.\nCorrect that row, or set env.action_masks=false."
            )
    return batch | samples


def first_forbidden(network: Network, rows: Tensors) -> int | None:
    """A row whose action its mask forbids."""
    distribution, on_device = network.distribution, moved(rows, network.device)
    # Under uniform logits, only a masked action is impossible.
    uniform = torch.zeros(len(next(iter(rows.values()))), distribution.num_outputs)
    if not (logits := network.masked(uniform.to(network.device), on_device)).any():
        return None
    empty = network.masks.first_empty_row({name: x.numpy() for name, x in rows.items()})
    samples = distribution.from_env(on_device, "action")
    legal = distribution.log_prob(logits, samples) > MASKED_LOGIT / 2
    return int(legal.int().argmin()) if empty is None and not legal.all() else empty


def fit_normalizers(network: Network, batch: Tensors, rows: np.ndarray) -> None:
    """Adds those rows to their statistics."""
    for chunk in _chunks(rows, network) if len(rows) else ():
        for name, normalizer in network.normalizers.items():
            if name in batch:
                values = batch[name][chunk].to(network.device)
                normalizer.merge(normalizer.measure(values), len(chunk))


def validate(network: Network, batch: Tensors, episodes: np.ndarray) -> dict[str, float]:
    """The negative log-likelihood, and how the most likely action compares with the shown one."""
    totals: defaultdict[str, float] = defaultdict(float)
    with torch.no_grad():
        for chunk, logits in _forward(network, batch, episodes):
            totals["loss"] -= network.distribution.log_prob(logits, chunk).sum().item()
            chosen, right, errors = network.distribution.choose(logits, {}), [], []
            for name, leaf in network.actions.items():
                ours, theirs = (x[name].reshape(len(logits), -1).double() for x in (chosen, chunk))
                if leaf.is_box:
                    errors.append((ours - theirs).abs())
                else:
                    right.append((ours == theirs).double())
            for tag, columns in (("accuracy", right), ("action_error", errors)):
                if columns:
                    totals[tag] += torch.cat(columns, dim=1).mean(dim=1).sum().item()
    return {f"validation/{tag}": total / episodes[:, 1].sum() for tag, total in totals.items()}


def _forward(
    network: Network, batch: Tensors, episodes: np.ndarray
) -> Iterator[tuple[Tensors, torch.Tensor]]:
    """Every row of the episodes once, with its logits."""
    if not network.state_inputs:
        for rows in _chunks(rows_of(episodes), network):
            chunk = moved({name: tensor[rows] for name, tensor in batch.items()}, network.device)
            yield chunk, network(chunk)[0]
        return
    by_length, lanes = episodes[episodes[:, 1].argsort()], _chunk_rows(network) // WINDOW
    for first in range(0, len(episodes), lanes):
        firsts, lengths = torch.tensor(by_length[first : first + lanes]).T.unsqueeze(-1)
        state = as_tensors(network.initial_state(len(firsts)))
        for steps in torch.arange(int(lengths.max())).split(WINDOW):
            rows = (firsts + torch.minimum(steps, lengths - 1)).flatten()
            chunk = moved({name: tensor[rows] for name, tensor in batch.items()}, network.device)
            logits, _, following = network(chunk | state, len(steps))
            state, real = dict(zip(state, following, strict=True)), (steps < lengths).flatten()
            yield {name: tensor[real] for name, tensor in chunk.items()}, logits[real]


def _chunk_rows(network: Network) -> int:
    return 256 if network.has_images else 2048


def _chunks(rows: np.ndarray, network: Network) -> tuple[torch.Tensor, ...]:
    return torch.from_numpy(rows).split(_chunk_rows(network))
