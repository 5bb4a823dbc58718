"""Times imitation's behaviour cloning on a .npz file, in its own environment. Prints JSON last.

Usage: python peer_imitation.py FILE THREADS
"""

import json
import sys
import tempfile
import time

import numpy as np
import torch
from gymnasium import spaces
from imitation.algorithms.bc import BC
from imitation.data.types import Transitions
from imitation.util import logger
from stable_baselines3.common.policies import ActorCriticPolicy

torch.set_num_threads(int(sys.argv[2]))
with np.load(sys.argv[1]) as file:
    obs, acts, dones = file["observations"], file["actions"], file["terminals"]
observation_space = spaces.Box(-np.inf, np.inf, obs.shape[1:])
action_space = spaces.Box(-1, 1, acts.shape[1:])
with tempfile.TemporaryDirectory() as log_dir:
    trainer = BC(
        observation_space=observation_space,
        action_space=action_space,
        rng=np.random.default_rng(0),
        policy=ActorCriticPolicy(observation_space, action_space, lambda _: 1e-3),
        demonstrations=Transitions(obs, acts, np.array([{}] * len(obs)), obs, dones),
        batch_size=256,
        device="cpu",
        custom_logger=logger.configure(log_dir, ["tensorboard"]),
    )
    trainer.train(n_batches=10, progress_bar=False)
    began = time.perf_counter()
    trainer.train(n_batches=600, progress_bar=False)
    print(json.dumps({"samples_per_second": 600 * 256 / (time.perf_counter() - began)}))
