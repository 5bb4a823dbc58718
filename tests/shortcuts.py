"""What thousands of short runs need not each do again. None of it changes a result."""

import copy
import logging
import multiprocessing
import os
from functools import cache

import omegaconf
import yaml
from hydra.core.config_store import ConfigStore

from torchpolicy.fastpath import inductor
from torchpolicy.processes import children

# Or each of a hundred processes would import torch. Those that a command starts still do.
FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = [
    *("torchpolicy.algorithms.a3c.algorithm", "torchpolicy.algorithms.on_policy", "torch._dynamo"),
    *("torchpolicy.training.launch", "torchpolicy.training.run", "commands", "helpers"),
]


def take():
    children.CONTEXT = FORKS
    FORKS.set_forkserver_preload(_PRELOADED)
    ConfigStore.__deepcopy__ = lambda self, memo: self
    omegaconf._utils.parse = omegaconf.base.parse = cache(omegaconf.grammar_parser.parse)
    os.fsync = lambda descriptor: None
    yaml.load = _remembering(yaml.load)
    inductor._OPTIONS["cpp_cache_precompile_headers"] = True  # the tests build dozens of graphs
    logging.getLogger("torch.__trace").disabled = True  # pytest would record each traced tensor


def _remembering(load):
    seen = {}

    def remembered(stream, Loader):  # noqa: N803
        if not hasattr(stream, "seek"):
            return load(stream, Loader)
        if (key := (stream.read(), Loader.__name__)) not in seen:
            stream.seek(0)
            seen[key] = load(stream, Loader)
        return copy.deepcopy(seen[key])

    return remembered
