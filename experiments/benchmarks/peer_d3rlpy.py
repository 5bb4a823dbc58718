"""Times d3rlpy's IQL or cloning on a .npz file, in its own environment. Prints JSON last.

Arguments: iql|bc FILE THREADS UPDATES
"""

import json
import sys
import tempfile
import time

import d3rlpy
import numpy as np
import torch

loss, path, threads, updates = *sys.argv[1:3], *map(int, sys.argv[3:])
torch.set_num_threads(threads)
with np.load(path) as file:
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    zeros = np.zeros(len(file["actions"]))
    dataset = d3rlpy.dataset.MDPDataset(*(file.get(x, zeros).astype(np.float32) for x in names))
config = d3rlpy.algos.IQLConfig(batch_size=256)
if loss == "bc":  # with our network
    encoder = d3rlpy.models.VectorEncoderFactory([64, 64], "tanh")
    config = d3rlpy.algos.BCConfig(batch_size=256, encoder_factory=encoder)
learner = config.create(device="cpu")
with tempfile.TemporaryDirectory() as folder:
    logs = d3rlpy.logging.TensorboardAdapterFactory(folder)
    for count in (10, updates):  # the first builds it
        began = time.perf_counter()
        learner.fit(dataset, count, count, logger_adapter=logs, show_progress=False)
    print(json.dumps({"samples_per_second": updates * 256 / (time.perf_counter() - began)}))
