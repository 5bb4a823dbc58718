"""Parameter groups: parts of one flat tensor, each with its settings and perhaps a target copy."""

import copy
from collections.abc import Collection, Mapping
from itertools import groupby

from torch import Tensor, nn

from torchpolicy.config.schema import GroupConfig
from torchpolicy.errors import UserError, suggest

WHOLE = "model"  # the name of a group that holds every parameter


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
    if WHOLE in configs:
        if others := sorted(configs.keys() - {WHOLE}):
            raise UserError(f"groups.{WHOLE} is the whole model, so remove groups.{others[0]}.")
        (group := Group(configs[WHOLE], parameters)).spans.append(slice(None))
        return {WHOLE: group}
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


def is_in(groups: Collection[str], parameter: str) -> bool:
    return parameter.partition(".")[0] in groups or WHOLE in groups


def _owner(parameter: str, configs: Mapping[str, GroupConfig]) -> str:
    name = parameter.partition(".")[0]
    return name if name in configs else ""


class TargetCopy:
    """A copy of a group's module, whose weights trail the group's."""

    def __init__(self, model: nn.Module, name: str, group: Group) -> None:
        path = "" if name == WHOLE else name
        original = model.get_submodule(path)
        self.module = copy.deepcopy(original).requires_grad_(False).eval()
        self._original, self._group = original, group
        self._buffers = [k for k, _ in original.named_buffers() if k in original.state_dict()]
        own = dict(self.module.named_parameters(path))
        self._parameters = [own[each] for each in group.parameters]
        self.flat = group.weights[0].clone()
        self.link_parameters()

    def link_parameters(self) -> None:
        chunks = self.flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, chunk in zip(self._parameters, chunks, strict=True):
            parameter.data = chunk.view(parameter.shape)

    def follow(self, rate: float) -> None:
        self.flat.lerp_(self._group.weights[0], rate)
        for name in self._buffers:
            self.module.get_buffer(name).detach().copy_(self._original.get_buffer(name))
