"""Enforces CUDA's rules on tensors that are really on the CPU: no mixing, and no NumPy views."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "pretends", False)


def _placed(result, gpu):
    for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
        tensor.untyped_storage().pretends = gpu
    return result


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if function == Tensor.device.__get__:
            return CUDA if on_gpu(args[0]) else function(*args)
        if name in ("to", "cpu"):
            return self._move(name, *args, **kwargs)
        if name == "numpy" and on_gpu(args[0]):
            assert kwargs.get("force"), "a tensor on the GPU has no NumPy view"
            return args[0].detach().clone().numpy()
        if name in ("copy_", "__setitem__", "__set__", "__get__", "untyped_storage", "_parse_to"):
            return function(*args, **kwargs)
        assert name != "__array__" or not on_gpu(args[0]), "NumPy cannot read the GPU"
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        gpu = any(map(on_gpu, tensors))
        if gpu and name != "_has_compatible_shallow_copy_type":
            checked = (
                tensors[:1] if name == "__getitem__" else tensors
            )  # indices may be on the host
            assert all(on_gpu(x) for x in checked), f"{name} mixes devices"
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        result = function(*args, **kwargs)
        return _placed(result, True) if gpu else result

    @staticmethod
    def _move(name, tensor, *args, **kwargs):
        gpu, rest = on_gpu(tensor) and name == "to", []
        for each in [*args, kwargs.pop("device", None)]:
            if isinstance(each, Tensor):
                gpu, kwargs["dtype"] = on_gpu(each), each.dtype
            elif isinstance(each, str | torch.device):
                gpu = torch.device(each).type == "cuda"
            else:
                rest.append(each)
        dtype = next((x for x in rest if isinstance(x, torch.dtype)), kwargs.pop("dtype", None))
        kwargs["copy"] = kwargs.get("copy", False) or gpu != on_gpu(tensor)
        return _placed(tensor.to(dtype or tensor.dtype, **kwargs), gpu)
