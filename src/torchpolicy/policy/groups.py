"""Parameter groups: parts of one flat tensor, each with its settings and perhaps a target copy."""

import copy
from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from torchpolicy.config.schema import GroupConfig
from torchpolicy.errors import UserError, suggest


class Group:
    def __init__(self, config: GroupConfig, parameters: dict[str, nn.Parameter]) -> None:
        self.config, self.parameters = config, parameters
        self.spans: list[slice] = []  # of the flat tensor
        self.weights: list[Tensor] = []  # and views of those, with the gradient's beside them
        self.gradients: list[Tensor] = []


def split_into_groups(
    model: nn.Module, parameters: dict[str, nn.Parameter], configs: Mapping[str, GroupConfig]
) -> dict[str, Group]:
    """One for each sub-module that is named, and one with no name for the rest."""
    groups: dict[str, Group] = {}
    start = 0
    for name, run in groupby(parameters.items(), lambda item: _owner(item[0], configs)):
        members = dict(run)
        group = groups.setdefault(name, Group(configs.get(name, GroupConfig()), {}))
        group.parameters |= members
        end = start + sum(parameter.numel() for parameter in members.values())
        group.spans.append(slice(start, end))
        start = end
    if names := sorted(configs.keys() - groups.keys()):
        known = {each.partition(".")[0] for each in parameters}
        raise UserError(
            f"groups.{names[0]} is no trainable part of the model.\n{suggest(names[0], known)}"
        )
    return groups


def _owner(parameter: str, configs: Mapping[str, GroupConfig]) -> str:
    name = parameter.partition(".")[0]
    return name if name in configs else ""


class Target:
    """A copy of a group's module, whose weights trail the group's."""

    def __init__(self, original: nn.Module, name: str, group: Group) -> None:
        self.module = copy.deepcopy(original).requires_grad_(False).eval()
        self._original, self._group = original, group
        own = dict(self.module.named_parameters(name))
        self._parameters = [own[each] for each in group.parameters]
        self.flat = group.weights[0].clone()
        self.link_parameters()

    def link_parameters(self) -> None:
        chunks = self.flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, chunk in zip(self._parameters, chunks, strict=True):
            parameter.data = chunk.view(parameter.shape)

    def follow(self, rate: float) -> None:
        self.flat.lerp_(self._group.weights[0], rate)
        with torch.no_grad():
            for ours, theirs in zip(self.module.buffers(), self._original.buffers(), strict=True):
                ours.copy_(theirs)
