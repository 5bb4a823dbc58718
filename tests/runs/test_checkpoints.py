import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from helpers import files_up_to, make_batch, make_policy, same
from hypothesis import given
from hypothesis import strategies as st
from toys import Strict

import torchpolicy
from torchpolicy import UserError
from torchpolicy.runs import checkpoints


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    policy = make_policy("model.hidden=[4]")
    return policy, policy.export_checkpoint(tmp_path_factory.mktemp("saved"))


def test_observations_near_1000_act_the_same_in_a_new_process(train):
    obs = spaces.Box(999, 1001, (2,))
    run = train("loss=a2c", env=lambda: Strict(obs, spaces.Box(-1, 1, (1,))))
    policy = torchpolicy.load(run)
    assert policy.network.normalizers["obs"].count == 256  # training's rows, and not evaluation's
    code = f"print(torchpolicy.load('{run}').compute_actions([[999.5, 1000.25]])[0].item())"
    output = subprocess.check_output([sys.executable, "-c", f"import torchpolicy; {code}"])
    assert float(output) == policy.compute_actions([[999.5, 1000.25]])[0].item() != 0


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_anywhere_is_noticed(saved, position, truncate):
    policy, file = saved
    content = bytearray(file.read_bytes())
    index = int(position * len(content))
    content[index] ^= 0x40
    (damaged := file.with_name("damaged")).write_bytes(content[:index] if truncate else content)
    with pytest.raises(UserError, match=r"damaged|newer"):
        torchpolicy.load(damaged)
    assert same(torchpolicy.load(file).get_weights(), policy.get_weights())


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        make_policy().export_checkpoint(tmp_path)
    with pytest.raises(UserError, match=r"(?s)version 99.*Upgrade"):
        torchpolicy.load(tmp_path)


def test_a_checkpoint_cannot_have_code_called(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "ran",)

    (tmp_path / "pickled").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="not a torchpolicy checkpoint"):
        torchpolicy.load(tmp_path / "pickled")
    state = saved[0].state()
    state["config"]["hooks"] = {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}
    checkpoints.write(tmp_path / "crafted", state)
    with pytest.raises(UserError, match="must be a subclass"):
        torchpolicy.load(tmp_path / "crafted").learn_on_batch(make_batch(saved[0], 4))
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    first = make_policy()
    file = first.export_checkpoint(tmp_path)
    with (
        pytest.raises(UserError, match=r"(?s)too large.*free space"),
        files_up_to(file.stat().st_size // 2),
    ):
        make_policy("seed=1").export_checkpoint(tmp_path)
    assert same(torchpolicy.load(tmp_path).get_weights(), first.get_weights())
    assert list(file.parent.iterdir()) == [file]


def test_a_kill_at_any_line_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    script = """
import itertools, os, sys
from pathlib import Path
import numpy as np
from torchpolicy.runs import checkpoints
file = Path("checkpoint")
for fatal in itertools.count():
    checkpoints.write(file, {"x": np.zeros(1000)})
    if os.fork() == 0:
        lines = itertools.count()
        def trace(frame, event, argument):
            if frame.f_code.co_filename.endswith(("files.py", "pathlib/__init__.py")):
                return os._exit(9) if next(lines) == fatal else trace
        sys.settrace(trace)
        checkpoints.write(file, {"x": np.ones(1000)})
        os._exit(0)
    killed = os.wait()[1]
    print(checkpoints.read(file)["x"].mean())
    if not killed:
        break
"""
    means = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()
    assert len(means) > 20
    assert np.unique(np.array(means, float)).tolist() == [0, 1]


def test_a_wrong_path_says_what_to_give(saved, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        torchpolicy.load(tmp_path / "nothing")
    saved[0].export_checkpoint(tmp_path / "0")
    with pytest.raises(UserError, match="Name one run"):
        torchpolicy.load(tmp_path)
    with pytest.raises(UserError, match="init_from"):
        torchpolicy.train([f"resume={tmp_path}/0"])


def test_an_export_does_not_replace_what_a_run_resumes_from(train):
    run = train("loss=a2c", "compile=false")
    with pytest.raises(UserError, match="another path"):
        torchpolicy.load(run).export_checkpoint(run)
