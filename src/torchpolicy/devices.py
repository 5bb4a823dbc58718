"""Envs, buffers and programs' inputs and outputs are always in host memory; modules may not be."""

import torch

from torchpolicy.spaces.leaves import Tensors

CPU = torch.device("cpu")


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    return tensors if device == CPU else {name: x.to(device) for name, x in tensors.items()}
