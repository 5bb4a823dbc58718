"""Times torchpolicy beside its peers, and measures returns over seeds. Prints Markdown tables.

make benchmark ARGS='speed --only S1 S2'
"""

import argparse

from cloning import cloning_returns, cloning_speed, fine_tuning
from from_data import ASKED, OFFLINE, dagger, iql_speed, offline, table_loading
from inference import latency
from interfaces import SIZES, interfaces
from learning import LEARNING, curves, first_command, returns
from model_based import dyna_curves, dyna_speed, maze, sparse
from off_policy import OFF_POLICY, off_policy_curves, off_policy_speed, replay_memory, sb3_curves
from parallel import DIVIDED, engines, scaling, sweep, workers
from speed import BACKENDS, backends, gpu, memory, process, speed, tensor
from suite import a2c_defaults, a3c_defaults, ppo_defaults
from workloads import GPU_WORKLOADS, SUITE, TENSOR_WORKLOADS, WORKLOADS

if __name__ == "__main__":
    every = speed, tensor, gpu, backends, process, memory, scaling, workers, sweep, engines
    every += first_command, returns, curves, cloning_speed, cloning_returns, fine_tuning
    every += ppo_defaults, a2c_defaults, a3c_defaults
    every += maze, sparse, dyna_curves, dyna_speed
    every += offline, iql_speed, dagger, table_loading
    every += off_policy_speed, replay_memory, sb3_curves, off_policy_curves
    every += latency, interfaces  # last: they import torch, which a child's peak memory would count
    parts = {part.__name__: part for part in every}
    rows = [*WORKLOADS, *TENSOR_WORKLOADS, *GPU_WORKLOADS, *BACKENDS, *LEARNING, *OFF_POLICY]
    rows += [*OFFLINE, *ASKED, *DIVIDED, *SUITE, *SIZES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--only", nargs="+", choices=rows, help="these rows")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in arguments.parts or parts:
        print(f"\n{parts[part].__doc__}")
        parts[part](arguments)
