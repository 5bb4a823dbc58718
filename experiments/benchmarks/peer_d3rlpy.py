"""Times d3rlpy's IQL on a .npz file, in its own environment. Prints JSON last.

Arguments: FILE THREADS UPDATES
"""

import json
import sys
import tempfile
import time

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(int(sys.argv[2]))
with np.load(sys.argv[1]) as file:
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    dataset = d3rlpy.dataset.MDPDataset(*(file[name].astype(np.float32) for name in names))
learner, updates = d3rlpy.algos.IQLConfig(batch_size=256).create(device="cpu"), int(sys.argv[3])
with tempfile.TemporaryDirectory() as folder:
    logs = d3rlpy.logging.TensorboardAdapterFactory(folder)
    for count in (10, updates):  # the first builds it
        began = time.perf_counter()
        learner.fit(dataset, count, count, logger_adapter=logs, show_progress=False)
    print(json.dumps({"samples_per_second": updates * 256 / (time.perf_counter() - began)}))
