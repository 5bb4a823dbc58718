import os

import pytest

from torchpolicy import UserError
from torchpolicy.processes import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    (folder := tmp_path / "cgroup").mkdir()
    monkeypatch.setattr(machine, "CGROUP", folder)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return folder


def test_a_container_with_no_limits_has_the_whole_machine(container):
    whole = machine.allotted_cores(), machine.memory_bytes()
    (container / "cpu.max").write_text("max 100000\n")
    (container / "memory.max").write_text("max\n")
    assert (machine.allotted_cores(), machine.memory_bytes()) == whole
    assert whole[0] == len(os.sched_getaffinity(0))


def test_a_run_keeps_to_its_containers_limits(container, train):
    (container / "cpu.max").write_text("150000 100000\n")
    (container / "memory.max").write_text(f"{2**30}\n")
    assert machine.allotted_cores() == 1
    with pytest.raises(UserError, match=r"(?s)may use 1\.0.*replay\.capacity"):
        train("loss=dqn", "total_steps=1e8", "replay.capacity=1e8")
