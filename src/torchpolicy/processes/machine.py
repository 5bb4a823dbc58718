"""How much of the machine this process may use."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")  # a container sees all that its host has, but for these limits


def allotted_cores() -> int:
    # Where jobs or ranks share a machine, their launcher puts each one's share here.
    if (allotted := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(int(allotted), 1)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def memory_bytes() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        memory = min(memory, int((CGROUP / "memory.max").read_text()))
    return memory


def torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1
